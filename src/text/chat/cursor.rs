//! Reads text that may not all have arrived.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    /// More text may complete it.
    Short,
    Wrong,
}

pub type Read<T> = Result<T, Miss>;

/// Whether blanks between these two characters of markup mean nothing.
pub fn is_joint(before: char, after: char) -> bool {
    "{[,:>".contains(before) || "}]<".contains(after) || (before, after) == (']', '`')
}

#[derive(Debug, Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether the text ends here.
    pub finished: bool,
}

impl<'a> Cursor<'a> {
    pub fn whole(text: &'a str) -> Self {
        Self { rest: text, finished: true }
    }

    /// Takes blanks and `markup`, if that is what comes next. Its blanks and its joints match any run of blanks.
    pub fn eat(&mut self, markup: &str) -> Read<bool> {
        let mut rest = self.rest;
        let mut before = ' ';
        for character in markup.chars() {
            if !character.is_whitespace() {
                if before.is_whitespace() || is_joint(before, character) {
                    rest = rest.trim_start();
                }
                match rest.strip_prefix(character) {
                    Some(after) => rest = after,
                    None if rest.is_empty() && !self.finished => return Err(Miss::Short),
                    None => return Ok(false),
                }
            }
            before = character;
        }
        self.rest = rest;
        Ok(true)
    }

    /// As [`Self::eat`], but takes nothing.
    pub fn sees(mut self, markup: &str) -> Read<bool> {
        self.eat(markup)
    }

    pub fn expect(&mut self, markup: &str) -> Read<()> {
        self.eat(markup)?.then_some(()).ok_or(Miss::Wrong)
    }

    /// Whether nothing but blanks is left of a finished text.
    pub fn is_over(&self) -> bool {
        self.finished && self.rest.trim_start().is_empty()
    }

    /// Takes the text before `end`, and `end`.
    pub fn until(&mut self, end: &str) -> Read<&'a str> {
        let (text, rest) = self.rest.split_once(end).ok_or(Miss::Short)?;
        self.rest = rest;
        Ok(text)
    }

    /// Takes blanks and then one or more such characters.
    pub fn word(&mut self, belongs: impl Fn(char) -> bool) -> Read<&'a str> {
        let rest = self.rest.trim_start();
        let end = rest.find(|character| !belongs(character));
        let (word, after) = rest.split_at(end.or(self.finished.then_some(rest.len())).ok_or(Miss::Short)?);
        self.rest = after;
        if word.is_empty() { Err(Miss::Wrong) } else { Ok(word) }
    }
}
