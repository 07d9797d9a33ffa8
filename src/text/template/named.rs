//! The templates that `--chat-template` knows by name.

/// A name; the text before a system, user and assistant message; and the text after any.
const FORMATS: [(&str, [&str; 3], &str); 8] = [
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

pub fn names() -> String {
    FORMATS.map(|(name, ..)| name).join(", ")
}

/// Jinja that leaves out a message whose role the format lacks.
pub fn source(name: &str) -> Option<String> {
    let (_, [system, user, assistant], end) = FORMATS.iter().find(|format| format.0 == name)?;
    Some(format!(
        "{{% set heads = {{'system': {system:?}, 'user': {user:?}, 'assistant': {assistant:?}}} %}}\
         {{% for message in messages if heads[message.role] %}}\
         {{{{ heads[message.role] + (message.content or '') + {end:?} }}}}{{% endfor %}}\
         {{% if add_generation_prompt %}}{{{{ heads.assistant }}}}{{% endif %}}"
    ))
}
