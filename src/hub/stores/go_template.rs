//! Ollama's chat templates, which are Go's. They are needed only for a GGUF file that has none of its own.
//!
//! Such files are old, and their templates describe one turn by `.System`, `.Prompt` and `.Response`. That much is
//! translated. One that does more is known by its control tokens.

use serde_json::Value;

use crate::error::{Context, Result};

/// A mark, and the name of the format that has it. The first that is found counts.
const MARKS: [(&str, &str); 10] = [
    ("<|im_sep|>", "phi4"),
    ("<|im_start|>", "chatml"),
    ("<|start_header_id|>", "llama3"),
    ("<start_of_turn>", "gemma"),
    ("<|start_of_role|>", "granite"),
    ("<|START_OF_TURN_TOKEN|>", "command-r"),
    ("<|end|>", "phi3"),
    ("<<SYS>>", "llama2-sys"),
    ("[SYSTEM_PROMPT]", "mistral-v7"),
    ("[INST]", "mistral-v3"),
];

/// Calls `turn` for each reply, with what was said before it, and `opening` for the reply that is to come.
const TURNS: &str = "{% set said = namespace(system='', prompt='') %}{% for message in messages %}\
    {% set text = message.content or '' %}\
    {% if message.role == 'assistant' %}\
    {{ turn(said.system, said.prompt, text) }}{% set said.system = '' %}{% set said.prompt = '' %}\
    {% elif message.role == 'system' %}{% set said.system = (said.system + '\\n\\n' if said.system else '') + text %}\
    {% else %}{% set said.prompt = (said.prompt + '\\n\\n' if said.prompt else '') + text %}{% endif %}{% endfor %}\
    {% if said.system or said.prompt or add_generation_prompt %}{{ opening(said.system, said.prompt, '') }}{% endif %}";
const RESPONSE: &str = "{{ Response }}";

/// Jinja, or the name of a format.
pub fn translate(source: &str) -> Result<String> {
    let named = || MARKS.iter().find(|(mark, _)| source.contains(mark)).map(|(_, name)| name.to_string());
    of_one_turn(source).or_else(named).context(|| {
        "the model's file has no chat template, and Ollama's cannot be translated: give one with --chat-template-file"
    })
}

fn of_one_turn(source: &str) -> Option<String> {
    let mut turn = String::new();
    // The last turn is cut where its reply starts.
    let mut opening = None;
    let mut depth = 0_usize;
    let mut rest = source;
    while let Some((text, after)) = rest.split_once("{{") {
        let (action, after) = after.split_once("}}")?;
        let text = if action.starts_with('-') { text.trim_end() } else { text };
        rest = if action.ends_with('-') { after.trim_start() } else { after };
        turn += &literal(text);
        let words: Vec<_> = action.trim_matches('-').split_whitespace().collect();
        let jinja = match words[..] {
            ["if", ref condition @ ..] => {
                depth += 1;
                format!("{{% if {} %}}", expression(condition)?)
            }
            ["else", "if", ref condition @ ..] => format!("{{% elif {} %}}", expression(condition)?),
            ["else"] => "{% else %}".into(),
            ["end"] => {
                depth = depth.checked_sub(1)?;
                "{% endif %}".into()
            }
            _ => format!("{{{{ {} }}}}", expression(&words)?),
        };
        if jinja == RESPONSE {
            opening.get_or_insert_with(|| turn.clone() + &"{% endif %}".repeat(depth));
        }
        turn += &jinja;
    }
    turn += &literal(rest);
    let opening = opening.unwrap_or_else(|| {
        let whole = turn.clone();
        turn += RESPONSE;
        whole
    });
    let define = |name, body| format!("{{% macro {name}(System, Prompt, Response) %}}{body}{{% endmacro %}}");
    (depth == 0).then(|| define("turn", turn) + &define("opening", opening) + TURNS)
}

fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", Value::from(text)) }
}

fn expression(words: &[&str]) -> Option<String> {
    let variable = |word: &&str| {
        let name = word.trim_start_matches('$').strip_prefix('.')?;
        matches!(name, "System" | "Prompt" | "Response").then(|| name.to_owned())
    };
    match words {
        [only] => variable(only),
        ["not", operand] => Some(format!("not {}", variable(operand)?)),
        [operator @ ("and" | "or"), operands @ ..] => {
            Some(operands.iter().map(variable).collect::<Option<Vec<_>>>()?.join(&format!(" {operator} ")))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_of_one_turn_is_repeated_and_cut_at_the_last_reply() {
        let source = "{{ if .System }}S: {{ .System }}\n{{ end }}{{- if .Prompt }}U: {{ .Prompt }}\n{{ end -}}\n\
            A: {{ .Response }}</s>";
        let turns = [("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")];
        let messages = turns.map(|(role, content)| minijinja::context! {role, content});
        let variables = minijinja::context! {messages => Vec::from(messages), add_generation_prompt => true};
        let rendered = minijinja::Environment::new().render_str(&translate(source).unwrap(), variables).unwrap();
        assert_eq!(rendered, "S: a\nU: b\nA: c</s>U: d\nA: ");
    }

    #[test]
    fn any_other_is_known_by_its_tokens_or_refused() {
        assert_eq!(translate("{{ range .Messages }}<|im_start|>{{ .Role }}{{ end }}").unwrap(), "chatml");
        assert!(translate("{{ range .Messages }}{{ .Content }}{{ end }}").is_err());
    }
}
