//! The templates that `--chat-template` knows by name.

use crate::Token;
use crate::text::{TokenKind, Tokenizer};

/// A name; the text before a system, user and assistant message; and the text after any.
const FORMATS: [(&str, [&str; 3], &str); 10] = [
    ("chatml", ["<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n"], "<|im_end|>\n"),
    (
        "command-r",
        [
            "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>",
            "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>",
            "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
        ],
        "<|END_OF_TURN_TOKEN|>",
    ),
    ("gemma", ["", "<start_of_turn>user\n", "<start_of_turn>model\n"], "<end_of_turn>\n"),
    ("gemma4", ["<|turn>system\n", "<|turn>user\n", "<|turn>model\n"], "<turn|>\n"),
    ("glm4", ["<|system|>\n", "<|user|>\n", "<|assistant|>\n"], ""),
    (
        "granite",
        [
            "<|start_of_role|>system<|end_of_role|>",
            "<|start_of_role|>user<|end_of_role|>",
            "<|start_of_role|>assistant<|end_of_role|>",
        ],
        "<|end_of_text|>\n",
    ),
    (
        "llama3",
        [
            "<|start_header_id|>system<|end_header_id|>\n\n",
            "<|start_header_id|>user<|end_header_id|>\n\n",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ],
        "<|eot_id|>",
    ),
    ("phi3", ["<|system|>\n", "<|user|>\n", "<|assistant|>\n"], "<|end|>\n"),
    (
        "phi4",
        ["<|im_start|>system<|im_sep|>", "<|im_start|>user<|im_sep|>", "<|im_start|>assistant<|im_sep|>"],
        "<|im_end|>",
    ),
    ("zephyr", ["<|system|>\n", "<|user|>\n", "<|assistant|>\n"], "<|endoftext|>\n"),
];

/// The formats whose turns do not all have one shape, as Jinja.
const WRITTEN_OUT: [(&str, &str); 2] = [
    (
        "deepseek3",
        "{% for message in messages %}{% set text = message.content or '' %}\
         {% if message.role == 'system' %}{{ text + '\n\n' }}\
         {% elif message.role == 'user' %}{{ '<｜User｜>' + text }}\
         {% elif message.role == 'assistant' %}{{ '<｜Assistant｜>' + text + '<｜end▁of▁sentence｜>' }}{% endif %}\
         {% endfor %}{% if add_generation_prompt %}{{ '<｜Assistant｜>' }}{% endif %}",
    ),
    (
        "gpt-oss",
        "{{ '<|start|>system<|message|>Reasoning: ' + (reasoning_effort or 'medium') }}\
         {{ '\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>' }}\
         {% for message in messages %}{% set text = message.content or '' %}\
         {% if message.role == 'system' %}{{ '<|start|>developer<|message|># Instructions\n\n' + text + '<|end|>' }}\
         {% elif message.role == 'user' %}{{ '<|start|>user<|message|>' + text + '<|end|>' }}\
         {% elif message.role == 'assistant' %}{% set is_last = loop.last and not add_generation_prompt %}\
         {% if is_last and message.reasoning_content %}\
         {{ '<|start|>assistant<|channel|>analysis<|message|>' + message.reasoning_content + '<|end|>' }}{% endif %}\
         {{ '<|start|>assistant<|channel|>final<|message|>' + text + ('<|return|>' if is_last else '<|end|>') }}\
         {% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant' }}{% endif %}",
    ),
];

/// A token that only one format uses, and that format.
const TELLTALES: [(&str, &str); 10] = [
    ("<|turn>", "gemma4"),
    ("<start_of_turn>", "gemma"),
    ("<|start_header_id|>", "llama3"),
    ("<|channel|>", "gpt-oss"),
    ("<|start_of_role|>", "granite"),
    ("<|START_OF_TURN_TOKEN|>", "command-r"),
    ("<｜Assistant｜>", "deepseek3"),
    ("<|observation|>", "glm4"),
    ("<|im_sep|>", "phi4"),
    ("<|end|>", "phi3"),
];

/// A format in which `[INST]` opens a turn of the user's.
struct Instruct {
    name: &'static str,
    /// Before the first turn, and before each later one.
    opens: [&'static str; 2],
    /// On each side of a system message, and of a user's.
    system: [&'static str; 2],
    user: [&'static str; 2],
    /// Before a reply.
    reply: &'static str,
    /// Whether the user's messages, and the replies, lose their outer blanks.
    trims: [bool; 2],
}

const LLAMA_2: Instruct = Instruct {
    name: "llama2",
    opens: ["[INST] "; 2],
    system: ["", "\n"],
    user: ["", " [/INST]"],
    reply: "",
    trims: [false; 2],
};
const LLAMA_2_SYS: Instruct = Instruct { name: "llama2-sys", system: ["<<SYS>>\n", "\n<</SYS>>\n\n"], ..LLAMA_2 };
const MISTRAL_3: Instruct = Instruct {
    name: "mistral-v3",
    system: ["", "\n\n"],
    user: ["", "[/INST]"],
    reply: " ",
    trims: [false, true],
    ..LLAMA_2
};
const MISTRAL_7: Instruct = Instruct {
    name: "mistral-v7",
    opens: [""; 2],
    system: ["[SYSTEM_PROMPT] ", "[/SYSTEM_PROMPT]"],
    user: ["[INST] ", "[/INST]"],
    reply: " ",
    trims: [false; 2],
};
const INSTRUCT: [Instruct; 9] = [
    LLAMA_2,
    LLAMA_2_SYS,
    Instruct { name: "llama2-sys-bos", opens: ["[INST] ", "<s>[INST] "], ..LLAMA_2_SYS },
    Instruct { name: "llama2-sys-strip", trims: [true; 2], ..LLAMA_2_SYS },
    Instruct { name: "mistral-v1", opens: [" [INST] "; 2], user: LLAMA_2.user, trims: [false; 2], ..MISTRAL_3 },
    MISTRAL_3,
    Instruct { name: "mistral-v3-tekken", opens: ["[INST]"; 2], reply: "", trims: [false; 2], ..MISTRAL_3 },
    MISTRAL_7,
    Instruct {
        name: "mistral-v7-tekken",
        system: ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"],
        user: ["[INST]", "[/INST]"],
        reply: "",
        ..MISTRAL_7
    },
];

impl Instruct {
    fn source(&self) -> String {
        let Self { opens: [first, later], system, user, reply, .. } = self;
        let [text, answer] =
            self.trims.map(|trims| format!("(message.content or ''){}", if trims { " | trim" } else { "" }));
        format!(
            "{{% for message in messages if message.role != 'tool' %}}\
             {{{{ {first:?} if loop.first else {later:?} if loop.previtem.role == 'assistant' else '' }}}}\
             {{% if message.role == 'system' %}}{{{{ {:?} + {text} + {:?} }}}}\
             {{% elif message.role == 'user' %}}{{{{ {:?} + {text} + {:?} }}}}\
             {{% else %}}{{{{ {reply:?} + {answer} + '</s>' }}}}{{% endif %}}{{% endfor %}}",
            system[0], system[1], user[0], user[1],
        )
    }
}

pub fn names() -> String {
    let plain = FORMATS.map(|(name, ..)| name).into_iter().chain(WRITTEN_OUT.map(|(name, _)| name));
    plain.chain(INSTRUCT.map(|format| format.name)).collect::<Vec<_>>().join(", ")
}

/// The format for a model that comes without one, by the control tokens that it has.
pub fn for_vocabulary(tokenizer: &Tokenizer) -> &'static str {
    let has = |spelling| tokenizer.special(spelling).is_some();
    if let Some((_, name)) = TELLTALES.iter().find(|(token, _)| has(token)) {
        return name;
    }
    // Tekken, unlike SentencePiece, has no tokens for single bytes.
    let is_tekken = !(0..tokenizer.vocab_size() as u32).any(|id| tokenizer.kind(Token(id)) == TokenKind::Byte);
    match (has("[INST]"), has("[SYSTEM_PROMPT]"), is_tekken) {
        (true, true, true) => "mistral-v7-tekken",
        (true, true, false) => "mistral-v7",
        (true, false, true) => "mistral-v3-tekken",
        (true, false, false) => "mistral-v3",
        (false, ..) => "chatml",
    }
}

/// Jinja that leaves out a message whose role the format lacks.
pub fn source(name: &str) -> Option<String> {
    if let Some((_, source)) = WRITTEN_OUT.iter().find(|format| format.0 == name) {
        return Some((*source).into());
    }
    if let Some(format) = INSTRUCT.iter().find(|format| format.name == name) {
        return Some(format.source());
    }
    let (_, [system, user, assistant], end) = FORMATS.iter().find(|format| format.0 == name)?;
    Some(format!(
        "{{% set heads = {{'system': {system:?}, 'user': {user:?}, 'assistant': {assistant:?}}} %}}\
         {{% for message in messages if heads[message.role] %}}\
         {{{{ heads[message.role] + (message.content or '') + {end:?} }}}}{{% endfor %}}\
         {{% if add_generation_prompt %}}{{{{ heads.assistant }}}}{{% endif %}}"
    ))
}
