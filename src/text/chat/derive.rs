//! Finds a family's form of call in what its template writes for known calls, so that a new family needs no code.

use serde_json::{Map, Value, json};

use super::calls::CallReader;
use super::cursor::Cursor;
use super::form::{Arguments, Form, ID, INDEX, KEY, NAME, Tagged, tag_length};
use super::tags::{MESSAGE, Tags};
use super::{ReplyPart, Tool, ToolCall};
use crate::text::Tokenizer;

const NAMES: [&str; 2] = ["Zfirst", "Zsecond"];
/// Mistral's templates want ids of nine characters.
pub const IDS: [&str; 2] = ["Zcall0001", "Zcall0002"];
const VALUE: &str = "Zvalue";
pub const REPLY: &str = "Zreply";

/// A value of each type, under keys in the order in which a template may sort them.
fn every_type() -> Value {
    json!({
        "Zkey": VALUE, "Zkey1": 7001, "Zkey2": 7002.5, "Zkey3": true, "Zkey4": ["Zitem"], "Zkey5": {"Zinner": 7003},
        "Zkey6": VALUE,
    })
}

pub fn tools() -> Vec<Tool> {
    let typed = |kind: &str| json!({"type": kind, "description": "A value"});
    let mut properties = json!({
        "Zkey": typed("string"), "Zkey1": typed("integer"), "Zkey2": typed("number"), "Zkey3": typed("boolean"),
        "Zkey4": typed("array"), "Zkey5": typed("object"), "Zkey6": typed("string"),
    });
    properties["Zkey4"]["items"] = typed("string");
    properties["Zkey5"]["properties"] = json!({"Zinner": typed("integer")});
    properties["Zkey5"]["additionalProperties"] = typed("integer");
    let parameters = json!({"type": "object", "properties": properties, "required": ["Zkey"]});
    NAMES.map(|name| Tool { name: name.into(), description: "Zpurpose".into(), parameters: parameters.clone() }).into()
}

fn call(index: usize, arguments: Value) -> ToolCall {
    let arguments = arguments.as_object().cloned().unwrap_or_else(Map::new);
    ToolCall { id: IDS[index].into(), name: NAMES[index].into(), arguments }
}

/// One or two calls with one argument each.
pub fn simple_calls(count: usize) -> Vec<ToolCall> {
    (0..count).map(|index| call(index, json!({"Zkey": VALUE}))).collect()
}

/// Tags, words and other characters, without the blanks, each with its offset.
fn atoms(text: &str) -> Vec<(usize, &str)> {
    let mut atoms = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let length = tag_length(rest).unwrap_or(word.max(first.len_utf8()));
        atoms.push((text.len() - rest.len(), &rest[..length]));
        rest = rest[length..].trim_start();
    }
    atoms
}

/// Cuts `text` after the atoms that `other` starts with too.
fn split_shared_start<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let shared = atoms(text).into_iter().zip(atoms(other)).take_while(|(own, other)| own.1 == other.1);
    text.split_at(shared.last().map_or(0, |((at, atom), _)| at + atom.len()))
}

/// Cuts `text` before the atoms that `other` ends with too.
fn split_shared_end<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let pairs = atoms(text).into_iter().rev().zip(atoms(other).into_iter().rev());
    let shared = pairs.take_while(|(own, other)| own.1 == other.1);
    text.split_at(shared.last().map_or(text.len(), |((at, _), _)| at))
}

fn strip_start<'a>(text: &'a str, markup: &str) -> Option<&'a str> {
    let mut text = Cursor::whole(text);
    text.eat(markup).ok()?.then_some(text.rest)
}

/// Puts its sign in the place of each name, id and number.
fn generalise(markup: &str) -> String {
    let named = NAMES.iter().fold(markup.to_owned(), |text, name| text.replace(name, &NAME.to_string()));
    let mut text = IDS.iter().fold(named, |text, id| text.replace(id, &ID.to_string()));
    let is_number = |&(_, atom): &(usize, &str)| atom.bytes().all(|byte| byte.is_ascii_digit());
    let numbers: Vec<_> = atoms(&text).into_iter().filter(is_number).map(|(at, atom)| at..at + atom.len()).collect();
    for number in numbers.into_iter().rev() {
        text.replace_range(number, &INDEX.to_string());
    }
    text
}

/// What a template makes of an assistant's turn.
pub struct Samples<'a> {
    /// A whole prompt that ends with these calls, or with [`REPLY`] if there are none.
    pub render: &'a dyn Fn(&[ToolCall]) -> Option<String>,
    pub tags: &'a Tags,
    pub tokenizer: &'a Tokenizer,
}

impl Samples<'_> {
    /// The form, if it reads back what the template wrote.
    pub fn form(&self) -> Option<Form> {
        let varied = [call(0, every_type())];
        let written = self.written(&varied)?;
        let one = self.written(&simple_calls(1))?;
        let arguments = self.arguments(&one, &written)?;
        let two = self.written(&simple_calls(2)).filter(|text| text.contains(NAMES[1]) && !self.tags.has_channels);
        let mut form = match two {
            Some(two) => several(&around(&two, &arguments)?)?,
            None => {
                let [head, tail] = <[String; 2]>::try_from(around(&one, &arguments)?).ok()?;
                let between = if head.trim_start().starts_with('{') { ";" } else { "" }.into();
                Form { head: head.trim_start().into(), tail: tail.trim_end().into(), between, ..Form::default() }
            }
        };
        form.arguments = arguments;
        let is_named = form.head.contains(NAME) || self.tags.has_channels;
        (is_named && read_back(&form, &written)? == every_type()).then_some(form)
    }

    /// The text of the calls alone: without the frame of the turn, and without empty reasoning or an empty answer.
    pub fn written(&self, calls: &[ToolCall]) -> Option<String> {
        let plain = (self.render)(&[])?;
        let whole = (self.render)(calls)?;
        let (before, after) = plain.rsplit_once(REPLY)?;
        let mut text = split_shared_start(&whole, before).1;
        if self.tags.has_channels {
            text = text.split_once(MESSAGE)?.1;
        }
        while let Some(rest) = self.tags.marks().find_map(|mark| strip_start(text, mark)) {
            text = rest;
        }
        let spell = |&token| self.tokenizer.decode(&[token], true);
        let endings = self.tokenizer.end_of_generation().iter().map(spell).filter(|ending| !ending.is_empty());
        let end = endings.filter_map(|ending| text.find(&ending)).min().unwrap_or(text.len());
        // The marks that end an answer may share their last token with those that end the calls.
        let after = self.tags.marks().find_map(|mark| strip_start(after, mark)).unwrap_or(after);
        Some(text[..end.min(split_shared_end(text, after).0.len())].to_owned())
    }

    fn arguments(&self, one: &str, varied: &str) -> Option<Arguments> {
        let (before, rest) = one.split_once("Zkey")?;
        let (middle, _) = rest.split_once(VALUE)?;
        let before: String = before.split_whitespace().collect();
        Some(match middle.strip_prefix(':') {
            _ if before.ends_with("{\"") => Arguments::Json,
            _ if before.ends_with('(') => Arguments::Python,
            Some(mark) if before.ends_with('{') => Arguments::Bare(mark.trim().into()),
            _ => Arguments::Tagged(self.tagged(middle, varied)?),
        })
    }

    fn tagged(&self, value_open: &str, varied: &str) -> Option<Tagged> {
        let key = KEY.to_string();
        let gap = varied.split_once(VALUE)?.1.split_once("Zkey1")?.0.replace("Zkey", &key);
        let last = varied.rsplit_once(VALUE)?.1.replace("Zkey6", &key);
        let mut close = split_shared_start(&gap, &last).0;
        // Where one token leads every tag, the last one belongs to the next tag.
        if let Some((lead, _)) = close.split_once("</").filter(|(lead, _)| !lead.trim().is_empty()) {
            close = close.strip_suffix(lead).unwrap_or(close);
        }
        let value_close = close.trim();
        let key_open = gap[close.len()..].trim_start();

        let mut typed_opens: Vec<String> = Vec::new();
        for (key, start) in [("Zkey1", "7001"), ("Zkey2", "7002"), ("Zkey3", "rue"), ("Zkey4", "["), ("Zkey5", "{")] {
            let rest = varied.split_once(key)?.1;
            // A family that marks types does so between the first and the last sign of `value_open`.
            let end = atoms(value_open).last()?.1;
            let length = rest.split(start).next()?.rfind(end).map(|at| at + end.len());
            let open = length.filter(|_| strip_start(rest, value_open).is_none()).map(|length| rest[..length].into());
            typed_opens.extend(open.filter(|open| !typed_opens.contains(open)));
        }
        let marked_up = self.written(&[call(0, json!({"Zkey": "<a>\n&"}))])?;
        (!key_open.is_empty() && !value_close.is_empty()).then(|| Tagged {
            key_open: key_open.into(),
            value_open: value_open.trim_end().into(),
            typed_opens,
            value_close: value_close.into(),
            is_padded: value_open.ends_with('\n'),
            has_cdata: marked_up.contains("<![CDATA["),
            prints_python: varied.contains("'Zitem'"),
        })
    }
}

/// The markup before, between and after the arguments of simple calls.
fn around(text: &str, arguments: &Arguments) -> Option<Vec<String>> {
    let mut pieces = Vec::new();
    let mut rest = text;
    while let Some((before, inside)) = rest.split_once("Zkey") {
        let after = inside.split_once(VALUE)?.1;
        let (start, end) = match arguments {
            Arguments::Json | Arguments::Bare(_) => (before.rfind('{')?, after.split_once('}')?.1),
            Arguments::Python => (before.rfind('(')?, after.split_once(')')?.1),
            Arguments::Tagged(tagged) => {
                (before.rfind(&tagged.key_open)?, strip_start(after, &tagged.close_of("Zkey"))?)
            }
        };
        pieces.push(generalise(&before[..start]));
        rest = end;
    }
    pieces.push(generalise(rest));
    Some(pieces)
}

/// What both calls have belongs to a call, and the rest to their run.
fn several(pieces: &[String]) -> Option<Form> {
    let [first, middle, last] = pieces else { return None };
    let (tail, close) = split_shared_start(last, middle);
    let after_tail = split_shared_start(middle, last).1;
    let (open, head) = split_shared_end(first, after_tail);
    Some(Form {
        open: open.trim_start().into(),
        head: head.into(),
        tail: tail.into(),
        between: split_shared_end(after_tail, first).0.into(),
        close: close.trim_end().into(),
        ..Form::default()
    })
}

/// The arguments of a text that is one call.
fn read_back(form: &Form, text: &str) -> Option<Value> {
    let mut text = Cursor::whole(text);
    let mut parts = Vec::new();
    CallReader::new(Some(0)).read(form, &tools(), &mut text, &mut parts).ok()?;
    match &parts[..] {
        [ReplyPart::Call(call)] if text.is_over() => serde_json::from_str(&call.arguments).ok(),
        _ => None,
    }
}

/// The form of a family whose template shows tools but leaves calls to the client, by a sign in its source.
pub fn unwritten(source: &str) -> Option<Form> {
    let has = |sign: &str| source.contains(sign);
    if has("List of tools: ") {
        let python = Form { head: NAME.into(), arguments: Arguments::Python, ..Form::default() };
        Some(python.listed("<|tool_call_start|>", "<|tool_call_end|>"))
    } else if has("<|/tool|>") {
        Some(Form::object("", "").listed("<|tool_call|>", "<|/tool_call|>"))
    } else if has("<|tool_call|>") {
        Some(Form::object("", "").listed("<|tool_call|>", ""))
    } else {
        has("<tool_call>").then(Form::hermes)
    }
}
