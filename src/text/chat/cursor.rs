//! Reads text that may not all have arrived.

use serde_json::{Map, Value};

/// Shallow enough for a request that quotes the value to be accepted.
const MAX_DEPTH: usize = 64;
pub const GEMMA_QUOTE: &str = "<|\"|>";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    /// More text may complete it.
    Short,
    Wrong,
}

pub type Read<T> = Result<T, Miss>;

#[derive(Debug, Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether the text ends here.
    pub finished: bool,
}

impl<'a> Cursor<'a> {
    /// Takes blanks and `word`, if that is what comes next.
    pub fn eat(&mut self, word: &str) -> Read<bool> {
        let rest = self.rest.trim_start();
        match rest.strip_prefix(word) {
            Some(after) => self.rest = after,
            None if !self.finished && word.starts_with(rest) => return Err(Miss::Short),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn expect(&mut self, word: &str) -> Read<()> {
        self.eat(word)?.then_some(()).ok_or(Miss::Wrong)
    }

    /// A closing tag, which models leave out at the end of a reply.
    pub fn close(&mut self, tag: &str) -> Read<()> {
        if self.finished && self.rest.trim().is_empty() { Ok(()) } else { self.expect(tag) }
    }

    /// Takes the text before `end`, and `end`.
    pub fn until(&mut self, end: &str) -> Read<&'a str> {
        let (text, rest) = self.rest.split_once(end).ok_or(Miss::Short)?;
        self.rest = rest;
        Ok(text)
    }

    /// Takes a name, number or keyword.
    fn word(&mut self) -> Read<&'a str> {
        let rest = self.rest.trim_start();
        let end = rest.find(|c: char| c.is_whitespace() || ":,{}[]<\"".contains(c));
        let (word, after) = rest.split_at(end.or(self.finished.then_some(rest.len())).ok_or(Miss::Short)?);
        self.rest = after;
        if word.is_empty() { Err(Miss::Wrong) } else { Ok(word) }
    }

    /// JSON, with the liberties that models take: Gemma's quotes and bare keys, Python's constants, raw line ends.
    pub fn value(&mut self) -> Read<Value> {
        self.nested(0)
    }

    fn nested(&mut self, depth: usize) -> Read<Value> {
        if depth > MAX_DEPTH {
            return Err(Miss::Wrong);
        }
        if self.eat("{")? {
            let mut map = Map::new();
            while self.more("}", map.is_empty())? {
                let key = self.string()?.map_or_else(|| self.word().map(String::from), Ok)?;
                self.expect(":")?;
                map.insert(key, self.nested(depth + 1)?);
            }
            return Ok(map.into());
        }
        if self.eat("[")? {
            let mut items = Vec::new();
            while self.more("]", items.is_empty())? {
                items.push(self.nested(depth + 1)?);
            }
            return Ok(items.into());
        }
        if let Some(text) = self.string()? {
            return Ok(text.into());
        }
        match self.word()? {
            "True" => Ok(true.into()),
            "False" => Ok(false.into()),
            "None" => Ok(Value::Null),
            word => serde_json::from_str(word).map_err(|_| Miss::Wrong),
        }
    }

    /// Whether a list has another item.
    fn more(&mut self, end: &str, first: bool) -> Read<bool> {
        if first || self.eat(",")? { Ok(!self.eat(end)?) } else { self.expect(end).map(|()| false) }
    }

    fn string(&mut self) -> Read<Option<String>> {
        if self.eat(GEMMA_QUOTE)? {
            return Ok(Some(self.until(GEMMA_QUOTE)?.into()));
        }
        if !self.eat("\"")? {
            return Ok(None);
        }
        let mut escaped = false;
        let is_end = |c: char| {
            !std::mem::replace(&mut escaped, false) && {
                escaped = c == '\\';
                c == '"'
            }
        };
        let (body, rest) = self.rest.split_once(is_end).ok_or(Miss::Short)?;
        self.rest = rest;
        let body = body.replace('\n', "\\n").replace('\r', "\\r").replace('\t', "\\t");
        serde_json::from_str(&format!("\"{body}\"")).map(Some).map_err(|_| Miss::Wrong)
    }
}
