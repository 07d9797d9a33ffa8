//! Turns arguments that are written as tags into JSON while they arrive. Tags do not tell `1` from `"1"`, so the schema
//! decides.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Miss, Read};
use super::form::Tagged;
use super::literal::{self, Literal, push_escaped};
use super::schema::{Kind, Resolver};

const MAX_KEY_BYTES: usize = 256;
/// A longer word is no number or constant.
const MAX_SCALAR_BYTES: usize = 40;
const MAX_DEPTH: usize = 32;
const CDATA: [&str; 2] = ["<![CDATA[", "]]>"];

/// What stays the same throughout one call.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub tagged: &'a Tagged,
    /// The markup after the arguments.
    pub tail: &'a str,
    pub parameters: &'a Value,
}

impl Context<'_> {
    /// Whether the arguments end here.
    fn ends(&self, text: Cursor) -> Read<bool> {
        Ok(text.is_over() || text.sees(self.tail.trim_start().lines().next().unwrap_or_default())?)
    }
}

#[derive(Debug, Clone, Default)]
pub struct TaggedReader {
    /// So far, with the open one last.
    keys: Vec<String>,
    open: Option<Argument>,
}

#[derive(Debug, Clone)]
struct Argument {
    kinds: Vec<Kind>,
    /// With the end of character data before it, if the value is that.
    close: String,
    state: State,
}

#[derive(Debug, Clone)]
enum State {
    Start,
    /// The text so far, whose type only its end will tell.
    Undecided(String),
    String,
    Literal(Literal),
    Close,
}

impl TaggedReader {
    /// Takes as much as is certain, and succeeds before the tail. The braces are the caller's to write.
    pub fn read(&mut self, context: Context, text: &mut Cursor, json: &mut String) -> Read<()> {
        loop {
            if let Some(argument) = &mut self.open {
                argument.read(context, &self.keys, text, json)?;
                self.open = None;
            }
            if context.ends(*text)? {
                return Ok(());
            }
            let mut ahead = *text;
            let (key, marks_string) = key(context.tagged, &mut ahead)?;
            *text = ahead;
            json.extend((!self.keys.is_empty()).then_some(','));
            *json += &format!("{}:", Value::from(key));
            let mut resolver = Resolver::new(context.parameters);
            let schema = resolver.inner(context.parameters, Some(key));
            let mut kinds = resolver.kinds(&schema);
            match marks_string {
                Some(true) if kinds.contains(&Kind::String) => kinds = vec![Kind::String],
                Some(false) if kinds != [Kind::String] => kinds.retain(|&kind| kind != Kind::String),
                _ => {}
            }
            self.open = Some(Argument { kinds, close: context.tagged.close_of(key), state: State::Start });
            self.keys.push(key.into());
        }
    }
}

/// Takes the markup around a key. In a family that marks types, it also tells whether a string follows.
fn key<'a>(tagged: &Tagged, text: &mut Cursor<'a>) -> Read<(&'a str, Option<bool>)> {
    text.expect(&tagged.key_open)?;
    let rest = text.rest;
    for (at, _) in rest.char_indices().skip(1).take_while(|&(at, _)| at <= MAX_KEY_BYTES) {
        text.rest = &rest[at..];
        for (index, open) in [&tagged.value_open].into_iter().chain(&tagged.typed_opens).enumerate() {
            if text.eat(open)? {
                return Ok((rest[..at].trim(), (!tagged.typed_opens.is_empty()).then_some(index == 0)));
            }
        }
    }
    Err(if rest.len() > MAX_KEY_BYTES { Miss::Wrong } else { Miss::Short })
}

impl Argument {
    fn read(&mut self, context: Context, keys: &[String], text: &mut Cursor, json: &mut String) -> Read<()> {
        loop {
            match &mut self.state {
                State::Start => self.start(context.tagged, text, json)?,
                State::Literal(literal) => {
                    literal.read(text, "", json)?;
                    self.state = State::Close;
                }
                State::Close => return text.eat(&self.close).map(drop),
                State::Undecided(_) | State::String => return self.text(context, keys, text, json),
            }
        }
    }

    fn start(&mut self, tagged: &Tagged, text: &mut Cursor, json: &mut String) -> Read<()> {
        let mut ahead = *text;
        let is_typed = !self.kinds.contains(&Kind::String) && !tagged.nests();
        if is_typed && (ahead.sees("{")? || ahead.sees("[")?) {
            self.state = State::Literal(Literal::default());
        } else if tagged.has_cdata && ahead.eat(CDATA[0])? {
            self.close.insert_str(0, CDATA[1]);
            self.state = State::String;
            json.push('"');
        } else if ahead.rest.is_empty() {
            return Err(Miss::Short);
        } else {
            ahead.rest = ahead.rest.strip_prefix('\n').filter(|_| tagged.is_padded).unwrap_or(ahead.rest);
            self.state = State::Undecided(String::new());
        }
        *text = ahead;
        Ok(())
    }

    /// Reads on to the end of a value that is plain text.
    fn text(&mut self, context: Context, keys: &[String], text: &mut Cursor, json: &mut String) -> Read<()> {
        let whole = text.rest;
        let mut certain = whole.len();
        let mut outcome = Err(Miss::Short);
        text.rest = "";
        for (at, _) in whole.match_indices(|c| c == '\n' || self.close.starts_with(c)) {
            let mut ahead = Cursor { rest: &whole[at..], ..*text };
            let ends = self.ends(context, keys, &whole[..at], &mut ahead);
            if ends != Ok(false) {
                certain = at;
                text.rest = if ends.is_ok() { ahead.rest } else { &whole[at..] };
                outcome = ends.map(drop);
                break;
            }
        }
        match &mut self.state {
            State::Undecided(raw) => {
                *raw += &whole[..certain];
                if is_string(raw, &self.kinds, context.tagged) {
                    json.push('"');
                    push_escaped(json, raw);
                    self.state = State::String;
                } else if outcome.is_ok() {
                    let mut resolver = Resolver::new(context.parameters);
                    let schema = resolver.inner(context.parameters, keys.last().map(String::as_str));
                    *json += &typed(raw, &schema, context.tagged, &mut resolver, 0).to_string();
                }
            }
            _ => push_escaped(json, &whole[..certain]),
        }
        if outcome.is_ok() && matches!(self.state, State::String) {
            json.push('"');
        }
        outcome
    }

    /// Whether the value ends here, after the part of it that is in `before`. If so, its closing tag is taken.
    fn ends(&self, context: Context, keys: &[String], before: &str, text: &mut Cursor) -> Read<bool> {
        let Context { tagged, tail, parameters } = context;
        let starts_line = text.rest.starts_with('\n');
        text.rest = &text.rest[usize::from(starts_line)..];
        if text.rest.starts_with(char::is_whitespace) {
            return Ok(false);
        }
        // A value may itself hold the closing tag, which then leads nowhere.
        if (tagged.is_padded || !starts_line) && text.eat(&self.close)? {
            let is_inner = match (&self.state, keys.last()) {
                (State::Undecided(raw), Some(key)) if tagged.nests() && is_compound(&self.kinds) => {
                    let raw = [raw, before].concat();
                    raw.matches(&tagged.open_of(key)).count() > raw.matches(&self.close).count()
                }
                _ => false,
            };
            return Ok(!is_inner && (text.sees(&tagged.key_open)? || context.ends(*text)?));
        }
        if !starts_line || !tagged.typed_opens.is_empty() || tagged.nests() {
            return Ok(false);
        }
        // The closing tag is left out where a line starts with another argument, or with the call's whole end.
        let declared = parameters["properties"].as_object().into_iter().flat_map(Map::keys);
        for key in declared.filter(|key| !keys.contains(key)) {
            if text.sees(&tagged.open_of(key))? {
                return Ok(true);
            }
        }
        text.sees(tail)
    }
}

fn is_compound(kinds: &[Kind]) -> bool {
    kinds.contains(&Kind::Array) || kinds.contains(&Kind::Object)
}

/// Whether a value that starts with `raw` is a string, however it goes on.
fn is_string(raw: &str, kinds: &[Kind], tagged: &Tagged) -> bool {
    let word = raw.trim();
    let has = |kind| kinds.contains(&kind);
    let has_scalars = [Kind::Integer, Kind::Number, Kind::Boolean, Kind::Null].into_iter().any(has);
    let may_be_other = match word.chars().next() {
        _ if tagged.nests() && is_compound(kinds) => true,
        None => kinds != [Kind::String],
        Some('{') => has(Kind::Object),
        Some('[') => has(Kind::Array),
        Some(_) => has_scalars && word.len() <= MAX_SCALAR_BYTES && !word.contains(char::is_whitespace),
    };
    has(Kind::String) && !may_be_other
}

fn typed(raw: &str, schema: &Value, tagged: &Tagged, resolver: &mut Resolver, depth: usize) -> Value {
    let kinds = resolver.kinds(schema);
    let has = |kind| kinds.contains(&kind);
    let children = children(raw, tagged).filter(|_| tagged.nests() && is_compound(&kinds) && depth < MAX_DEPTH);
    if let Some(children) = children.filter(|children| !children.is_empty() || !has(Kind::String)) {
        let is_list = has(Kind::Array) && children.iter().all(|(key, _)| *key == Tagged::ITEM);
        let children = children.into_iter().map(|(key, raw)| {
            let schema = resolver.inner(schema, (!is_list).then_some(key));
            (key, typed(raw, &schema, tagged, resolver, depth + 1))
        });
        return if is_list { children.map(|(_, value)| value).collect() } else { children.collect() };
    }
    let fits = |value: &Value| !value.is_string() && (!has(Kind::String) || has(Kind::of(value)));
    literal::parse(raw).filter(|value| fits(value) && !raw.trim_start().starts_with('(')).unwrap_or_else(|| raw.into())
}

/// The keys and texts of a value that is made of tags.
fn children<'a>(raw: &'a str, tagged: &Tagged) -> Option<Vec<(&'a str, &'a str)>> {
    let mut text = Cursor::whole(raw);
    let mut children = Vec::new();
    while !text.is_over() {
        let (key, _) = key(tagged, &mut text).ok()?;
        let open = tagged.open_of(key);
        let close = tagged.close_of(key);
        let start = text.rest;
        let mut unclosed = 1;
        while unclosed > 0 {
            unclosed += text.until(&close).ok()?.matches(&open).count();
            unclosed -= 1;
        }
        children.push((key, &start[..start.len() - text.rest.len() - close.len()]));
    }
    Some(children)
}
