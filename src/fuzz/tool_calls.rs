//! The reply parser under any text, with the set-up that its tests share.

use std::sync::{Arc, LazyLock};

use serde_json::{Map, Value, json};

use super::{SENTENCEPIECE, Target};
use crate::text::chat::*;
use crate::text::{ChatTemplate, Tokenizer};

pub const TOOL_CALLS: Target = Target { name: "tool-calls", run, seeds };

/// A way to write calls, as pieces of Jinja in which `c` is a call's function.
pub struct Family {
    pub name: &'static str,
    /// What stands before the calls, for each, between two and after them.
    pub calls: [&'static str; 4],
    /// Reasoning `Hm`, then a call of `f` with `n` 1 and `s` `é}`.
    pub sample: &'static str,
}

pub const FAMILIES: [Family; 15] = [
    Family {
        name: "object",
        calls: ["", "<tool_call>\n{{ c | tojson }}\n</tool_call>", "\n", ""],
        sample: "<think>\nHm\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"é}\"}}\n</tool_call>",
    },
    Family {
        name: "padded tags",
        calls: [
            "",
            "<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments | items %}<parameter={{ k }}>\n{{ show(v) }}\n\
             </parameter>\n{% endfor %}</function>\n</tool_call>",
            "\n",
            "",
        ],
        sample: "<think>Hm</think><tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\né}\n</parameter>\n\
                 </function>\n</tool_call>",
    },
    Family {
        name: "bare object",
        calls: ["", r#"{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}"#, ";", ""],
        sample: r#"<think>Hm</think>{"name": "f", "parameters": {"n": 1, "s": "é}"}}"#,
    },
    Family {
        name: "list",
        calls: ["[TOOL_CALLS][", r#"{{ (c | tojson)[:-1] }}, "id": "{{ call.id }}"}"#, ", ", "]"],
        sample: r#"<think>Hm</think>[TOOL_CALLS][{"name": "f", "arguments": {"n": 1, "s": "é}"}, "id": "abc234XYZ"}]"#,
    },
    Family {
        name: "name and id",
        calls: ["", "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]{{ c.arguments | tojson }}", "", ""],
        sample: r#"<think>Hm</think>[TOOL_CALLS]f[CALL_ID]abc234XYZ[ARGS]{"n": 1, "s": "é}"}"#,
    },
    Family {
        name: "own quotes",
        calls: [
            "{# <|channel>thought #}",
            r#"<|tool_call>call:{{ c.name }}{{ '{' }}{% for k, v in c.arguments | items %}{{ '' if loop.first else ',' }}{{ k }}:{{ v | tojson | replace('"', '<|"|>') }}{% endfor %}}<tool_call|>"#,
            "",
            "",
        ],
        sample: "<|channel>thought\nHm<channel|><|tool_call>call:f{n:1,s:<|\"|>é}<|\"|>}<tool_call|>",
    },
    Family {
        name: "channels",
        calls: [
            "{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}",
            " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>",
            "",
            "",
        ],
        sample: "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f \
                 <|constrain|>json<|message|>{\"n\": 1, \"s\": \"é}\"}",
    },
    Family {
        name: "addressed tags",
        calls: [
            "{# to=self<|message|> to=user<|message|> #}",
            " to={{ c.name }}<|message|><run name=\"{{ c.name }}\">{% for k, v in c.arguments | items %}\
             <arg name=\"{{ k }}\">{{ show(v) }}</arg>{% endfor %}</run>",
            "<|eom|><|start|>assistant",
            "",
        ],
        sample: " to=self<|message|>Hm<|eom|><|start|>assistant to=f<|message|><run name=\"f\"><arg name=\"n\">1</arg>\
                 <arg name=\"s\">é}</arg></run>",
    },
    Family {
        name: "key and value tags",
        calls: [
            "",
            "<use>{{ c.name }}{% for k, v in c.arguments | items %}<k>{{ k }}</k><v>{{ show(v) }}</v>{% endfor %}</use>",
            "",
            "",
        ],
        sample: "<think>Hm</think><use>f<k>n</k><v>1</v><k>s</k><v>é}</v></use>",
    },
    Family {
        name: "typed tags",
        calls: [
            "<｜M｜calls>\n",
            "<｜M｜call to=\"{{ c.name }}\">\n{% for k, v in c.arguments | items %}<｜M｜arg key=\"{{ k }}\" \
             text=\"{{ (v is string) | tojson }}\">{{ show(v) }}</｜M｜arg>\n{% endfor %}</｜M｜call>",
            "\n",
            "\n</｜M｜calls>",
        ],
        sample: "<think>Hm</think><｜M｜calls>\n<｜M｜call to=\"f\">\n<｜M｜arg key=\"n\" text=\"false\">1</｜M｜arg>\n\
                 <｜M｜arg key=\"s\" text=\"true\">é}</｜M｜arg>\n</｜M｜call>\n</｜M｜calls>",
    },
    Family {
        name: "nested tags",
        calls: [
            "｜M｜<calls>",
            "｜M｜<call to=\"{{ c.name }}\">{{ nest(c.arguments) }}｜M｜</call>",
            "",
            "｜M｜</calls>",
        ],
        sample: "<think>Hm</think>｜M｜<calls>｜M｜<call to=\"f\">｜M｜<x-n>1｜M｜</x-n>｜M｜<x-s>é}｜M｜</x-s>｜M｜</call>｜M｜</calls>",
    },
    Family {
        name: "python",
        calls: [
            "<|calls_start|>[",
            "{{ c.name }}({% for k, v in c.arguments | items %}{{ '' if loop.first else ', ' }}{{ k }}={{ v | tojson }}{% endfor %})",
            ", ",
            "]<|calls_end|>",
        ],
        sample: "<think>Hm</think><|calls_start|>[f(n=1, s='é}')]<|calls_end|>",
    },
    Family {
        name: "numbered",
        calls: [
            "<|all|>",
            "<|one|>tools.{{ c.name }}:{{ loop.index0 }}<|with|>{{ c.arguments | tojson }}<|/one|>",
            "",
            "<|/all|>",
        ],
        sample: r#"<think>Hm</think><|all|><|one|>tools.f:0<|with|>{"n": 1, "s": "é}"}<|/one|><|/all|>"#,
    },
    Family {
        name: "framed",
        calls: [
            "{# <|START_RESPONSE|> #}<|START_THINKING|><|END_THINKING|><|ACT|>[\n",
            r#" {"number": "{{ loop.index0 }}", "tool": "{{ c.name }}", "with": {{ c.arguments | tojson }}}"#,
            ",\n",
            "\n]<|/ACT|>",
        ],
        sample: r#"<|START_THINKING|>Hm<|END_THINKING|><|ACT|>[{"number": "0", "tool": "f", "with": {"n": 1, "s": "é}"}}]<|/ACT|>"#,
    },
    Family {
        name: "taught",
        calls: [""; 4],
        sample: "<think>Hm</think><tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\":1,\"s\":\"é}\"}}\n</tool_call>",
    },
];

impl Family {
    pub fn template(&self) -> String {
        let [open, call, between, close] = self.calls;
        let tags = if open.contains("{#") { "" } else { "{# <think> #}" };
        let macros = "{% macro show(v) %}{{ v if v is string else v | tojson }}{% endmacro %}\
            {% macro nest(v) %}{% if v is mapping %}{% for k, w in v | items %}｜M｜<x-{{ k }}>{{ nest(w) }}｜M｜</x-{{ k }}>{% endfor %}\
            {% elif v is sequence and v is not string %}{% for w in v %}{{ nest({'item': w}) }}{% endfor %}\
            {% else %}{{ show(v) }}{% endif %}{% endmacro %}";
        format!(
            "{tags}{macros}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}\
             {{% if m.tool_calls %}}{open}{{% for call in m.tool_calls %}}{{% set c = call.function %}}\
             {{{{ '' if loop.first else {between:?} }}}}{call}{{% endfor %}}{{{{ {close:?} }}}}{{% endif %}}</s>{{% endfor %}}\
             {{% if add_generation_prompt %}}assistant: {{% endif %}}"
        )
    }

    pub fn format(&self, tokenizer: &Arc<Tokenizer>) -> ChatFormat {
        ChatFormat::new(ChatTemplate::new(&self.template(), tokenizer).unwrap())
    }
}

fn seeds() -> Vec<Vec<u8>> {
    FAMILIES.iter().zip(0..).map(|(family, index)| [&[index], family.sample.as_bytes()].concat()).collect()
}

fn run(data: &[u8]) {
    static SHAPES: LazyLock<Vec<Shape>> = LazyLock::new(|| {
        FAMILIES.iter().map(|family| shape(&family.format(&SENTENCEPIECE), vec![tool()], ToolChoice::Auto)).collect()
    });
    let Some((&choice, text)) = data.split_first() else { return };
    parse(&SHAPES[usize::from(choice) % SHAPES.len()], &String::from_utf8_lossy(text));
}

pub fn tool() -> Tool {
    let properties = json!({
        "n": {"type": "integer", "description": "A count"},
        "s": {"type": "string", "description": "A text"},
        "v": {"type": "array", "items": {"type": "boolean"}, "description": "Switches"},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["s"]});
    Tool { name: "f".into(), description: "Does things".into(), parameters }
}

/// Of the reply to a first question.
pub fn shape(format: &ChatFormat, tools: Vec<Tool>, choice: ToolChoice) -> Shape {
    let messages = vec![Message::new(Role::User, "Hi")];
    format.prepare(Conversation { messages, tools, choice, ..Conversation::default() }, &Map::new()).unwrap().1
}

/// The parts as JSON, after checking that they are the same however the text is cut. The arguments of a call that is
/// not whole stay text.
pub fn parse(shape: &Shape, text: &str) -> Value {
    parse_as(shape, text, ReasoningFormat::Apart, false)
}

pub fn parse_as(shape: &Shape, text: &str, format: ReasoningFormat, is_cut: bool) -> Value {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cut_up = |most: usize| {
        let mut parser = Parser::new(shape, format);
        let mut parts = Vec::new();
        let mut rest = text;
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(random.usize(1..=most)));
            for part in parser.push(piece) {
                part.append_to(&mut parts);
            }
        }
        for part in parser.finish("", is_cut) {
            part.append_to(&mut parts);
        }
        let describe = |part| match part {
            ReplyPart::Reasoning(text) => json!({"reasoning": text}),
            ReplyPart::Text(text) => json!(text),
            ReplyPart::Call(Call { name, arguments, is_whole: false, .. }) => json!({name: arguments}),
            ReplyPart::Call(call) => json!({call.name: serde_json::from_str::<Map<_, _>>(&call.arguments).unwrap()}),
            ReplyPart::Arguments { .. } => panic!("arguments without a call in {text:?}"),
        };
        parts.into_iter().map(describe).collect::<Value>()
    };
    let whole = cut_up(usize::MAX);
    for most in [1, 2, 3, 5, 8, 20] {
        assert_eq!(cut_up(most), whole, "{text:?} in pieces of up to {most}");
    }
    whole
}
