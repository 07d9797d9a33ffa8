//! Reads one run of tool calls while it arrives, in any [`Form`].

use serde_json::Value;

use super::cursor::{Cursor, Miss, Read};
use super::form::{Arguments, Form, ID, INDEX, NAME};
use super::literal::Literal;
use super::tagged::{Context, TaggedReader};
use super::{Call, ReplyPart, Tool};

/// The keys with which an object may start that is a call.
const ENVELOPE_KEYS: [&str; 6] = ["name", "type", "id", "arguments", "parameters", "tool_name"];

#[derive(Debug, Clone)]
pub struct CallReader {
    state: State,
    /// The index of the tool, once it is known.
    tool: Option<usize>,
}

#[derive(Debug, Clone)]
enum State {
    Open,
    Head,
    Literal(Literal),
    Tagged(TaggedReader),
    /// An envelope whose members come in another order or under other names, and its JSON so far.
    Reordered(Literal, String),
    /// The members of an envelope that follow the arguments.
    Members,
    /// The tail, from this offset on.
    Tail(usize),
    Between,
    Done,
}

impl CallReader {
    /// `tool` is the one that a header has named already.
    pub fn new(tool: Option<usize>) -> Self {
        Self { state: State::Open, tool }
    }

    /// Whether the last call that was begun has all its arguments.
    pub fn is_between_calls(&self) -> bool {
        !matches!(self.state, State::Literal(_) | State::Tagged(_))
    }

    /// Takes as much as is certain, and succeeds at the end of the run. Closing marks may be missing.
    pub fn read(&mut self, form: &Form, tools: &[Tool], text: &mut Cursor, parts: &mut Vec<ReplyPart>) -> Read<()> {
        let mark = if let Arguments::Bare(mark) = &form.arguments { mark.as_str() } else { "" };
        let after_envelope = form.envelope().and(form.tail.find('}')).map(|brace| brace + 1);
        let after_arguments = || if after_envelope.is_some() { State::Members } else { State::Tail(0) };
        loop {
            // These take what they can even if they have to wait. All other states take all or nothing.
            let mut json = String::new();
            let streamed = match (&mut self.state, &form.arguments) {
                (State::Literal(literal), _) => Some(literal.read(text, mark, &mut json)),
                (State::Tagged(reader), Arguments::Tagged(tagged)) => {
                    let parameters = &tools[self.tool.ok_or(Miss::Wrong)?].parameters;
                    let context = Context { tagged, tail: &form.tail, parameters };
                    Some(reader.read(context, text, &mut json).inspect(|()| json.push('}')))
                }
                (State::Reordered(literal, json), _) => {
                    literal.read(text, mark, json)?;
                    ReplyPart::Call(from_envelope(json, tools).ok_or(Miss::Wrong)?).append_to(parts);
                    self.state = State::Tail(after_envelope.unwrap_or(0));
                    None
                }
                _ => None,
            };
            if let Some(outcome) = streamed {
                ReplyPart::Arguments { json, is_last: outcome.is_ok() }.append_to(parts);
                outcome?;
                self.state = after_arguments();
            }

            let mut ahead = *text;
            self.state = match self.state {
                State::Open => ahead.expect(&form.open).map(|()| State::Head)?,
                State::Head => self.head(form, tools, &mut ahead, parts)?,
                State::Members if ahead.eat(",")? => {
                    let mut ignored = String::new();
                    Literal::default().read(&mut ahead, mark, &mut ignored)?;
                    ahead.expect(":")?;
                    Literal::default().read(&mut ahead, mark, &mut ignored)?;
                    State::Members
                }
                State::Members => ahead.eat("}").map(|_| State::Tail(after_envelope.unwrap_or(0)))?,
                State::Tail(at) => match form.tail[at..].split_inclusive('\n').next() {
                    Some(line) => ahead.eat(line).map(|_| State::Tail(at + line.len()))?,
                    None => State::Between,
                },
                State::Between => self.between(form, tools, &mut ahead)?,
                _ => return Ok(()),
            };
            *text = ahead;
        }
    }

    fn head(&mut self, form: &Form, tools: &[Tool], text: &mut Cursor, parts: &mut Vec<ReplyPart>) -> Read<State> {
        let mut ahead = *text;
        let found = pattern(&form.head, tools, &mut ahead).and_then(|found| match &form.arguments {
            Arguments::Tagged(_) => Ok(found),
            Arguments::Python => ahead.sees("(")?.then_some(found).ok_or(Miss::Wrong),
            Arguments::Json | Arguments::Bare(_) => ahead.sees("{")?.then_some(found).ok_or(Miss::Wrong),
        });
        if let (Err(Miss::Wrong), Some(brace)) = (found, form.envelope()) {
            pattern(&form.head[..brace], tools, text)?;
            for key in ENVELOPE_KEYS {
                if text.sees(&format!("{{\"{key}\""))? {
                    return Ok(State::Reordered(Literal::default(), String::new()));
                }
            }
        }
        let (tool, own_id) = found?;
        self.tool = tool.or(self.tool);
        let mut call = begin(&tools[self.tool.ok_or(Miss::Wrong)?], own_id);
        *text = ahead;
        let is_tagged = matches!(form.arguments, Arguments::Tagged(_));
        call.arguments.extend(is_tagged.then_some('{'));
        parts.push(ReplyPart::Call(call));
        Ok(if is_tagged { State::Tagged(TaggedReader::default()) } else { State::Literal(Literal::default()) })
    }

    fn between(&self, form: &Form, tools: &[Tool], text: &mut Cursor) -> Read<State> {
        if !form.close.is_empty() && text.eat(&form.close)? {
            return Ok(State::Done);
        }
        let is_separated = text.eat(&form.between)? && !form.between.trim().is_empty();
        if !form.is_list() {
            return Ok(State::Done);
        }
        match pattern(&form.head, tools, &mut { *text }) {
            Err(Miss::Short) if !text.finished => Err(Miss::Short),
            Err(_) if !is_separated => Ok(State::Done),
            _ => Ok(State::Head),
        }
    }
}

/// Takes markup with what its signs stand for. Returns the tool that it names, and the id that it gives.
fn pattern<'a>(markup: &str, tools: &[Tool], text: &mut Cursor<'a>) -> Read<(Option<usize>, Option<&'a str>)> {
    let mut tool = None;
    let mut id = None;
    for piece in markup.split_inclusive([NAME, ID, INDEX]) {
        text.expect(piece.trim_end_matches([NAME, ID, INDEX]))?;
        match piece.chars().last() {
            Some(NAME) => tool = Some(name(tools, text)?),
            Some(ID) => id = Some(text.word(|c| c.is_ascii_alphanumeric() || "_-".contains(c))?),
            Some(INDEX) => _ = text.word(|c| c.is_ascii_digit())?,
            _ => {}
        }
    }
    Ok((tool, id))
}

/// Takes the longest name of a tool that the text starts with.
fn name(tools: &[Tool], text: &mut Cursor) -> Read<usize> {
    let rest = text.rest.trim_start();
    if !text.finished && tools.iter().any(|tool| tool.name.starts_with(rest)) {
        return Err(Miss::Short);
    }
    let goes_on = |after: &str| after.starts_with(|c: char| c.is_alphanumeric() || "_-.".contains(c));
    let fits = |(_, tool): &(usize, &Tool)| rest.strip_prefix(&tool.name).is_some_and(|after| !goes_on(after));
    let (index, tool) =
        tools.iter().enumerate().filter(fits).max_by_key(|(_, tool)| tool.name.len()).ok_or(Miss::Wrong)?;
    text.rest = &rest[tool.name.len()..];
    Ok(index)
}

/// The id is unique, which the model's own need not be, and ends with the model's own so that history repeats it.
fn begin(tool: &Tool, own_id: Option<&str>) -> Call {
    let mut id: String = "call_".chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect();
    if let Some(own) = own_id.filter(|id| is_short_id(id)) {
        id.extend(["_", own]);
    }
    Call { id, name: tool.name.clone(), arguments: String::new(), is_whole: false }
}

fn from_envelope(json: &str, tools: &[Tool]) -> Option<Call> {
    let object: Value = serde_json::from_str(json).ok()?;
    let name = object.get("name").or(object.get("tool_name"))?;
    let tool = tools.iter().find(|tool| *name == tool.name)?;
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        None if object.as_object()?.len() > 1 => return None,
        None | Some(Value::Null) => Value::Object(Default::default()),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(other) => other.clone(),
    };
    let call = begin(tool, object["id"].as_str());
    arguments.is_object().then(|| Call { arguments: arguments.to_string(), is_whole: true, ..call })
}

/// Whether it is an id as Mistral's templates demand them.
pub fn is_short_id(id: &str) -> bool {
    id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
