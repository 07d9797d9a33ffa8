//! Finds out what a template can express, by rendering small conversations through it.

use serde_json::{Value, json};

use super::{Syntax, Tags};
use crate::text::{Chat, ChatTemplate};

/// The first is assumed of a template that names none.
const TAGS: [Tags; 6] = [
    Tags { open: "<think>", close: "</think>" },
    Tags { open: "<|channel|>analysis<|message|>", close: "<|end|>" },
    Tags { open: "<|channel>thought", close: "<channel|>" },
    Tags { open: "[THINK]", close: "[/THINK]" },
    Tags { open: "<|START_THINKING|>", close: "<|END_THINKING|>" },
    Tags { open: "<seed:think>", close: "</seed:think>" },
];

const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Debug, Clone, Copy)]
pub struct Abilities {
    pub syntax: Syntax,
    pub tags: Tags,
    /// Whether the template names its tags.
    pub thinks: bool,
    pub string_content: bool,
    pub typed_content: bool,
    pub leading_system: bool,
    /// Whether a later system message is shown where it stands.
    pub later_system: bool,
    pub repeated_roles: bool,
    pub empty_reply: bool,
    pub parallel_calls: bool,
    pub user_after_tool: bool,
    /// Whether it takes reasoning only as a part of the content.
    pub typed_reasoning: bool,
    /// Whether it shows the reasoning of earlier turns.
    pub keeps_reasoning: bool,
    /// Firefunction's fails without a `functions` of its own, and then gets its tools in the generic form.
    pub needs_functions: bool,
}

/// How a template takes `reasoning_effort`.
pub struct Efforts {
    pub is_read: bool,
    /// Those that change the prompt, lowest first. Of several with one effect, the highest.
    pub levels: Vec<&'static str>,
    pub refused: Vec<&'static str>,
}

impl Efforts {
    pub fn of(template: &ChatTemplate) -> Self {
        let messages = [json!({"role": "user", "content": "Zone"})];
        let render = |level: &str| {
            let kwargs = json!({"enable_thinking": true, "reasoning_effort": level});
            let chat = Chat { messages: &messages, kwargs: kwargs.as_object(), ..Chat::default() };
            template.render(&chat).ok().map(|prompt| prompt.text)
        };
        let unknown = render("Zlevel");
        let rendered = LEVELS.map(render);
        let counts = |&at: &usize| {
            rendered[at].is_some() && rendered[at] != unknown && !rendered[at + 1..].contains(&rendered[at])
        };
        let levels: Vec<_> = (0..LEVELS.len()).filter(counts).map(|at| LEVELS[at]).collect();
        // `none` switches thinking off and never reaches the template.
        let refused = (1..LEVELS.len()).filter(|&at| rendered[at].is_none() && !levels.is_empty()).map(|at| LEVELS[at]);
        Self { is_read: template.source(false).contains("reasoning_effort"), refused: refused.collect(), levels }
    }
}

impl Abilities {
    pub fn of(template: &ChatTemplate) -> Self {
        let render = |messages: &[Value], tools: &[Value]| {
            template.render(&Chat { messages, tools, ..Chat::default() }).map(|prompt| prompt.text).unwrap_or_default()
        };
        let shows = |messages: &[Value], tools: &[Value], words: &[&str]| {
            let text = render(messages, tools);
            words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        let typed = |text: &str| json!([{"type": "text", "text": text}]);
        let string_content = shows(&[json!({"role": "user", "content": "Zone"})], &[], &["Zone"]);
        let typed_text = render(&[json!({"role": "user", "content": typed("Zone")})], &[]);
        let typed_content = typed_text.contains("Zone") && !typed_text.contains("type");
        let say = |role: &str, text: &str| json!({"role": role, "content": if typed_content && !string_content { typed(text) } else { text.into() }});
        let [first, second] = ["Zone", "Ztwo"].map(|text| say("user", text));
        let system = say("system", "Zrule");
        let reply = say("assistant", "Zreply");

        let schema = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}});
        let function = json!({"name": "probe", "description": "Zpurpose", "parameters": schema});
        let tools = [json!({"type": "function", "function": function})];
        let calling = |values: &[&str]| {
            let call = |value| {
                let function = json!({"name": "probe", "arguments": {"key": value}});
                json!({"id": value, "type": "function", "function": function})
            };
            let result = |id| json!({"role": "tool", "name": "probe", "tool_call_id": id, "content": "Zresult"});
            let calls: Vec<_> = values.iter().map(call).collect();
            let turn = [first.clone(), json!({"role": "assistant", "content": "", "tool_calls": calls})];
            turn.into_iter().chain(values.iter().map(result)).collect::<Vec<_>>()
        };
        // Mistral's templates want ids of nine characters.
        let one = calling(&["Zvalue001"]);
        let two = calling(&["Zvalue001", "Zvalue002"]);
        let called = render(&one, &tools);
        let knows_tools = called.contains("Zpurpose") && called.contains("Zresult");
        let syntax = called.split_once("Zone").filter(|_| knows_tools).map(|(_, rest)| Syntax::of_probe(rest));

        let source = template.source(false);
        let named = |tags: &&Tags| source.contains(tags.open) || tags.close != "<|end|>" && source.contains(tags.close);
        let tags = TAGS.iter().find(named);
        let thought = json!({"role": "assistant", "content": "Zreply", "reasoning_content": "Zidea"});
        let parts = json!([{"type": "thinking", "thinking": "Zidea"}, {"type": "text", "text": "Zreply"}]);
        let typed_thought = [first.clone(), json!({"role": "assistant", "content": parts}), second.clone()];
        let between = |middle: &[Value]| [std::slice::from_ref(&first), middle, std::slice::from_ref(&second)].concat();
        let keeps_reasoning = shows(&between(&[thought]), &[], &["Zidea"]);
        let typed_reasoning =
            !keeps_reasoning && tags.is_some_and(|tags| shows(&typed_thought, &[], &[tags.open, "Zidea"]));
        Self {
            syntax: syntax.unwrap_or(Syntax::Generic),
            tags: *tags.unwrap_or(&TAGS[0]),
            thinks: tags.is_some(),
            string_content,
            typed_content,
            leading_system: shows(&[system.clone(), first.clone()], &[], &["Zrule"]),
            later_system: shows(&between(&[reply, system]), &[], &["Zone", "Zreply", "Zrule", "Ztwo"]),
            repeated_roles: shows(&between(&[]), &[], &["Zone", "Ztwo"]),
            empty_reply: shows(&between(&[say("assistant", "")]), &[], &["Ztwo"]),
            parallel_calls: shows(&two, &tools, &["Zvalue001", "Zvalue002", "Zresult"]),
            user_after_tool: shows(&[one, vec![second]].concat(), &tools, &["Zresult", "Ztwo"]),
            typed_reasoning,
            keeps_reasoning: keeps_reasoning || typed_reasoning,
            needs_functions: source.contains("+ functions "),
        }
    }
}
