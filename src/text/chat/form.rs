//! How a family writes tool calls, as data. In its markup, one character each stands for what varies.

use serde_json::Value;

use super::ToolCall;

pub const NAME: char = '\u{1}';
pub const ID: char = '\u{2}';
/// The number of a call.
pub const INDEX: char = '\u{3}';
pub const KEY: char = '\u{4}';

/// A run of calls is `open`, then `head`, the arguments and `tail` of each, with `between` between two, then `close`.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct Form {
    pub open: String,
    pub head: String,
    pub arguments: Arguments,
    pub tail: String,
    pub between: String,
    pub close: String,
    /// Whether it is a call only if the reply ends with it.
    pub must_end_reply: bool,
}

#[derive(Debug, Clone, PartialEq, Default)]
pub enum Arguments {
    /// `{"a": "b"}`
    #[default]
    Json,
    /// `(a="b")`
    Python,
    /// `{a:<mark>b<mark>}`, with this quotation mark.
    Bare(String),
    /// `<parameter=a>b</parameter>`
    Tagged(Tagged),
}

/// An argument is `key_open`, its key, `value_open`, its value and `value_close`.
#[derive(Debug, Clone, PartialEq)]
pub struct Tagged {
    pub key_open: String,
    pub value_open: String,
    /// What stands for `value_open` before a value that is no string, in a family that marks types.
    pub typed_opens: Vec<String>,
    pub value_close: String,
    /// Whether a value has a line end on each side that is not part of it.
    pub is_padded: bool,
    /// Whether a string may be wrapped as XML's character data.
    pub has_cdata: bool,
    /// Whether lists and objects are written as Python prints them.
    pub prints_python: bool,
}

impl Tagged {
    /// The key of a list's items, where values nest.
    pub const ITEM: &str = "item";

    /// Whether lists and objects are made of tags too, which only a closing tag that names its key allows.
    pub fn nests(&self) -> bool {
        self.value_close.contains(KEY)
    }

    pub fn open_of(&self, key: &str) -> String {
        [&self.key_open, key, &self.value_open].concat()
    }

    pub fn close_of(&self, key: &str) -> String {
        self.value_close.replace(KEY, key)
    }
}

/// The length of the tag that a text starts with, such as `<tool_call>` or `[ARGS]`.
pub fn tag_length(text: &str) -> Option<usize> {
    let inner = match text.chars().next()? {
        '<' => text[1..].split_once('>').filter(|(inner, _)| !inner.contains(['<', '=', '"', '\n', NAME, KEY]))?.0,
        '[' => text[1..].split_once(']').filter(|(inner, _)| inner.chars().all(|c| c.is_uppercase() || c == '_'))?.0,
        _ => return None,
    };
    (!inner.is_empty()).then_some(inner.len() + 2)
}

impl Form {
    /// A JSON object with the name and the arguments, between two marks.
    pub fn object(before: &str, after: &str) -> Self {
        let head = format!("{before}{{\"name\": \"{NAME}\", \"arguments\": ");
        Self { head, tail: format!("}}{after}"), ..Self::default() }
    }

    /// The form that Hermes introduced, which is taught to a model that has none of its own.
    pub fn hermes() -> Self {
        Self { between: "\n".into(), ..Self::object("<tool_call>\n", "\n</tool_call>") }
    }

    /// This form as a list in brackets, between two marks.
    pub fn listed(self, before: &str, after: &str) -> Self {
        Self { open: format!("{before}["), between: ", ".into(), close: format!("]{after}"), ..self }
    }

    /// Whether several calls share one `open` and `close`.
    pub fn is_list(&self) -> bool {
        !self.open.is_empty() || !self.close.is_empty()
    }

    /// Where the head opens a JSON object that holds the name and the arguments.
    pub fn envelope(&self) -> Option<usize> {
        self.head.find('{').filter(|&at| self.head[at..].contains(NAME) && self.tail.contains('}'))
    }

    /// The markup from which it is plain that a call follows. Empty if the form starts as an answer could.
    pub fn opener(&self) -> String {
        let whole = [self.open.as_str(), &self.head].concat();
        let lead = whole.split([NAME, ID, INDEX]).next().unwrap_or_default().trim();
        if self.must_end_reply || lead.trim_start_matches(['[', ' ', '\n']).chars().next().is_none_or(|c| c == '{') {
            return String::new();
        }
        lead[..tag_length(lead).unwrap_or(lead.len())].into()
    }

    /// This form, and the slips from it whose meaning is plain: the outer tag left out, or a reply that is only JSON.
    pub fn with_slips(self) -> Vec<Self> {
        let inner = match self.head.split_once(">\n<") {
            _ if self.head.starts_with('<') && !self.open.is_empty() => Some(self.head.clone()),
            Some((outer, rest)) if self.open.is_empty() && !outer.contains(NAME) => Some(format!("<{rest}")),
            _ => None,
        };
        let inner = inner.map(|head| Self { open: String::new(), head, ..self.clone() });
        let is_json = self.arguments == Arguments::Json;
        let is_bare = is_json && self.head.starts_with('{') && self.open.is_empty();
        let bare = Self { between: ";".into(), must_end_reply: !is_json, ..Self::object("", "") };
        let fenced = Self { must_end_reply: true, ..Self::object("```json\n", "\n```") };
        [Some(self), inner, (!is_bare).then_some(bare), Some(fenced)].into_iter().flatten().collect()
    }

    /// All of its markup, for finding the control tokens in it.
    pub fn markup(&self) -> String {
        let inner = match &self.arguments {
            Arguments::Json | Arguments::Python => String::new(),
            Arguments::Bare(mark) => mark.clone(),
            Arguments::Tagged(tagged) => tagged.open_of("") + &tagged.typed_opens.concat() + &tagged.value_close,
        };
        [self.open.as_str(), &self.head, &inner, &self.tail, &self.between, &self.close].concat()
    }

    /// The calls as a model would write them. Markup passes through `own`.
    pub fn write(&self, calls: &[ToolCall], own: impl Fn(&str) -> String) -> String {
        let call = |(index, call): (usize, &ToolCall)| {
            let fill = |markup: &str| own(markup).replace(INDEX, &index.to_string()).replace(ID, &call.id);
            let named = |markup: &str| fill(markup).replace(NAME, &call.name);
            let members = call.arguments.iter();
            let arguments = match &self.arguments {
                Arguments::Json | Arguments::Bare(_) => spaced(&call.arguments.clone().into(), false),
                Arguments::Python => {
                    let members = members.map(|(key, value)| format!("{key}={}", spaced(value, true)));
                    format!("({})", members.collect::<Vec<_>>().join(", "))
                }
                Arguments::Tagged(tagged) => members.map(|(key, value)| tagged.write(key, value, &own)).collect(),
            };
            [named(&self.head), arguments, named(&self.tail)].concat()
        };
        let calls: Vec<String> = calls.iter().enumerate().map(call).collect();
        [own(&self.open), calls.join(&own(&self.between)), own(&self.close)].concat()
    }
}

impl Tagged {
    fn write(&self, key: &str, value: &Value, own: impl Fn(&str) -> String) -> String {
        let open = self.typed_opens.first().filter(|_| !value.is_string()).unwrap_or(&self.value_open);
        let text = value.as_str().map_or_else(|| spaced(value, self.prints_python), String::from);
        let pad = if self.is_padded { "\n" } else { "" };
        let close = own(&self.value_close).replace(KEY, key);
        format!("{}{key}{}{pad}{text}{pad}{close}", own(&self.key_open), own(open))
    }
}

/// JSON with the blanks that models are used to, and Python's constants if need be.
fn spaced(value: &Value, is_python: bool) -> String {
    let list = |items: Vec<String>| items.join(", ");
    let member = |(key, value): (&String, _)| format!("{}: {}", Value::from(key.as_str()), spaced(value, is_python));
    match value {
        Value::Array(items) => format!("[{}]", list(items.iter().map(|item| spaced(item, is_python)).collect())),
        Value::Object(members) => format!("{{{}}}", list(members.iter().map(member).collect())),
        Value::Bool(true) if is_python => "True".into(),
        Value::Bool(false) if is_python => "False".into(),
        Value::Null if is_python => "None".into(),
        _ => value.to_string(),
    }
}
