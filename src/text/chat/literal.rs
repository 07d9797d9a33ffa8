//! Turns a value into JSON while a model writes it. Besides JSON it reads what models write in its place: Python's
//! quotes, constants and keyword arguments, bare keys, a family's own quotation mark, raw line ends and a last comma.

use serde_json::Value;

use super::cursor::{Cursor, Miss, Read};

/// Shallow enough for a request that quotes the value to be accepted.
const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct Literal {
    /// What ends each open list, object or pair of parentheses.
    closers: Vec<&'static str>,
    next: Next,
}

#[derive(Debug, Clone, Copy, Default)]
enum Next {
    #[default]
    Value,
    Item {
        is_first: bool,
    },
    Comma,
    String(Quote),
}

#[derive(Debug, Clone, Copy)]
enum Quote {
    Plain(char),
    /// The family's own mark, between which nothing is escaped.
    Own,
}

/// A text that is one value and no more.
pub fn parse(text: &str) -> Option<Value> {
    let mut text = Cursor::whole(text);
    let mut json = String::new();
    Literal::default().read(&mut text, "", &mut json).ok()?;
    serde_json::from_str(&json).ok().filter(|_| text.is_over())
}

/// Adds text to a JSON string that is being written.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

impl Literal {
    /// Takes as much as is certain, and succeeds once the value is complete. `mark` is the family's own quotation mark,
    /// or empty.
    pub fn read(&mut self, text: &mut Cursor, mark: &str, json: &mut String) -> Read<()> {
        loop {
            let mut ahead = *text;
            match self.next {
                Next::Value => self.value(&mut ahead, mark, json)?,
                Next::String(quote) => {
                    let mut piece = String::new();
                    let outcome = string(text, quote, mark, &mut piece);
                    push_escaped(json, &piece);
                    outcome?;
                    json.push('"');
                    self.next = Next::Comma;
                    ahead = *text;
                }
                Next::Item { .. } | Next::Comma => {
                    let Some(&closer) = self.closers.last() else { return Ok(()) };
                    if ahead.eat(closer)? {
                        json.push(if closer == "]" { ']' } else { '}' });
                        self.closers.pop();
                        self.next = Next::Comma;
                    } else if let Next::Item { is_first } = self.next {
                        let key = (closer != "]").then(|| key(&mut ahead, mark, closer)).transpose()?;
                        json.extend((!is_first).then_some(','));
                        json.extend(key.map(|key| format!("{}:", Value::from(key))));
                        self.next = Next::Value;
                    } else {
                        ahead.expect(",")?;
                        self.next = Next::Item { is_first: false };
                    }
                }
            }
            *text = ahead;
        }
    }

    fn value(&mut self, text: &mut Cursor, mark: &str, json: &mut String) -> Read<()> {
        for (opener, closer) in [("{", "}"), ("[", "]"), ("(", ")")] {
            if text.eat(opener)? {
                if self.closers.len() == MAX_DEPTH || opener == "(" && !self.closers.is_empty() {
                    return Err(Miss::Wrong);
                }
                json.push(if opener == "[" { '[' } else { '{' });
                self.closers.push(closer);
                self.next = Next::Item { is_first: true };
                return Ok(());
            }
        }
        if let Some(quote) = open_quote(text, mark)? {
            json.push('"');
            self.next = Next::String(quote);
            return Ok(());
        }
        *json += match text.word(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))? {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => serde_json::from_str::<Value>(word).map(|_| word).map_err(|_| Miss::Wrong)?,
        };
        self.next = Next::Comma;
        Ok(())
    }
}

fn open_quote(text: &mut Cursor, mark: &str) -> Read<Option<Quote>> {
    for (spelling, quote) in [(mark, Quote::Own), ("\"", Quote::Plain('"')), ("'", Quote::Plain('\''))] {
        if !spelling.is_empty() && text.eat(spelling)? {
            return Ok(Some(quote));
        }
    }
    Ok(None)
}

/// Takes a key and the sign after it.
fn key(text: &mut Cursor, mark: &str, closer: &str) -> Read<String> {
    let sign = if closer == ")" { "=" } else { ":" };
    let mut key = String::new();
    match open_quote(text, mark)? {
        Some(quote) => string(text, quote, mark, &mut key)?,
        None => key += text.word(|c| !sign.contains(c) && !",{}\n\"".contains(c))?.trim_end(),
    }
    text.expect(sign)?;
    Ok(key)
}

/// Takes what is certain of an open string, and succeeds at its end.
fn string(text: &mut Cursor, quote: Quote, mark: &str, out: &mut String) -> Read<()> {
    let Quote::Plain(quote) = quote else {
        if let Ok(body) = text.until(mark) {
            *out += body;
            return Ok(());
        }
        let doubtful = text.rest.char_indices().map(|(at, _)| at).find(|&at| mark.starts_with(&text.rest[at..]));
        let (certain, rest) = text.rest.split_at(doubtful.unwrap_or(text.rest.len()));
        *out += certain;
        text.rest = rest;
        return Err(Miss::Short);
    };
    loop {
        let (plain, rest) = text.rest.split_at(text.rest.find([quote, '\\']).unwrap_or(text.rest.len()));
        *out += plain;
        text.rest = rest;
        if let Some(after) = rest.strip_prefix(quote) {
            text.rest = after;
            return Ok(());
        }
        let (character, length) = escape(rest)?;
        out.push(character);
        text.rest = &rest[length..];
    }
}

/// The character that an escape stands for, and the escape's length. A backslash that starts none stands for itself.
fn escape(text: &str) -> Read<(char, usize)> {
    let character = match text.chars().nth(1).ok_or(Miss::Short)? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'b' => '\u{8}',
        'f' => '\u{C}',
        same @ ('"' | '\'' | '\\' | '/') => same,
        'u' => {
            let Some(first) = code_unit(text)? else { return Ok(('\\', 1)) };
            let second = if (0xD800..0xDC00).contains(&first) { code_unit(&text[6..])? } else { None };
            let decoded = char::decode_utf16([first].into_iter().chain(second)).next().and_then(Result::ok);
            return Ok(decoded.map_or((char::REPLACEMENT_CHARACTER, 6), |c| (c, 6 * c.len_utf16())));
        }
        _ => return Ok(('\\', 1)),
    };
    Ok((character, 2))
}

/// The number of a `\uXXXX` with which the text starts.
fn code_unit(text: &str) -> Read<Option<u16>> {
    let fits = |(at, byte): (usize, u8)| b"\\u".get(at).map_or(byte.is_ascii_hexdigit(), |&wanted| wanted == byte);
    if !text.bytes().take(6).enumerate().all(fits) {
        return Ok(None);
    }
    Ok(u16::from_str_radix(text.get(2..6).ok_or(Miss::Short)?, 16).ok())
}
