//! Translates GBNF, llama.cpp's grammar notation, to llguidance's Lark.
//!
//! GBNF has no lexer, and Lark's is greedy: with `[a-z]+` as a lexeme, a following `"s"` could never match. So a
//! grammar without recursion becomes one lexeme, and in any other each lexeme is one character. Both keep the language.

use std::{collections::HashMap, fmt::Write};

use crate::{
    error::{Context, Result, bail, ensure},
    text::Tokenizer,
};

/// Bounds the nesting of groups, and the depth of a grammar that becomes one lexeme.
const MAX_DEPTH: usize = 64;
const MAX_REPEATS: usize = 100_000;
/// llguidance numbers its symbols in 16 bits, and makes several of each rule.
const MAX_RULES: usize = 16_384;

enum Item {
    /// The inside of a regular expression that matches one character.
    Character(String),
    /// The inside of Lark's `<[...]>`.
    Tokens(String),
    Rule(usize),
    Repeat {
        rule: usize,
        min: usize,
        max: Option<usize>,
    },
}

type Alternatives = Vec<Vec<Item>>;

struct Parser<'a> {
    rest: &'a str,
    tokenizer: &'a Tokenizer,
    names: HashMap<&'a str, usize>,
    /// Named rules, and one for each group. Rule 0 is `root`.
    rules: Vec<Option<Alternatives>>,
}

pub fn to_lark(source: &str, tokenizer: &Tokenizer) -> Result<String> {
    let rest = source.trim_start_matches('\u{FEFF}');
    let mut parser = Parser { rest, tokenizer, names: HashMap::from([("root", 0)]), rules: vec![None] };
    parser.rules().map_err(|error| {
        let line = source[..source.len() - parser.rest.len()].matches('\n').count() + 1;
        error.during(format_args!("failed to parse grammar at line {line}"))
    })?;
    if let Some(name) =
        parser.names.iter().filter(|&(_, &rule)| parser.rules[rule].is_none()).map(|(name, _)| name).min()
    {
        bail!("failed to parse grammar: the rule {name} is not defined");
    }
    ensure!(parser.rules.len() <= MAX_RULES, "it has more than {MAX_RULES} rules, groups and repetitions");
    let rules: Vec<Alternatives> = parser.rules.into_iter().flatten().collect();

    let prefix = if height(&rules, 0, MAX_DEPTH, &mut vec![None; rules.len()]).is_some() { 'R' } else { 'r' };
    let item = |item: &Item| match item {
        Item::Character(class) => format!("/{class}/"),
        Item::Tokens(ids) => format!("<[{ids}]>"),
        Item::Rule(rule) => format!("{prefix}{rule}"),
        Item::Repeat { max: Some(0), .. } => "\"\"".into(),
        Item::Repeat { rule, min, max: Some(max) } => format!("{prefix}{rule}{{{min},{max}}}"),
        Item::Repeat { rule, min, max: None } => format!("{prefix}{rule}{{{min},}}"),
    };
    let sequence = |items: &Vec<Item>| match items.as_slice() {
        [] => "\"\"".into(),
        items => items.iter().map(item).collect::<Vec<_>>().join(" "),
    };
    let mut lark = format!("start: {prefix}0\n");
    let mut pending = vec![0];
    let mut written = vec![false; rules.len()];
    while let Some(rule) = pending.pop() {
        if !std::mem::replace(&mut written[rule], true) {
            let _ =
                writeln!(lark, "{prefix}{rule}: {}", rules[rule].iter().map(sequence).collect::<Vec<_>>().join(" | "));
            pending.extend(rules[rule].iter().flatten().filter_map(Item::rule));
        }
    }
    Ok(lark)
}

impl Item {
    fn rule(&self) -> Option<usize> {
        match *self {
            Self::Rule(rule) | Self::Repeat { rule, .. } => Some(rule),
            _ => None,
        }
    }
}

/// The depth of a rule that is a regular expression no deeper than `room`. Recursion runs out of room.
fn height(rules: &[Alternatives], rule: usize, room: usize, known: &mut [Option<usize>]) -> Option<usize> {
    if known[rule].is_none() {
        let mut below = 0;
        for item in rules[rule].iter().flatten() {
            match (item, item.rule()) {
                (Item::Tokens(_), _) => return None,
                (_, Some(inner)) => below = below.max(height(rules, inner, room.checked_sub(1)?, known)?),
                _ => {}
            }
        }
        known[rule] = Some(below + 1);
    }
    known[rule].filter(|&height| height <= room)
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Result<()> {
        self.skip(true);
        while !self.rest.is_empty() {
            let rule = self.name().context(|| "expected a rule name")?;
            self.skip(false);
            self.expect("::=")?;
            self.rules[rule] = Some(self.alternatives(0)?);
            ensure!(self.rest.is_empty() || self.rest.starts_with(['\r', '\n']), "expected the end of the line");
            self.skip(true);
        }
        Ok(())
    }

    /// Outside parentheses a line end ends the rule, unless it is next to a `|`.
    fn alternatives(&mut self, depth: usize) -> Result<Alternatives> {
        ensure!(depth <= MAX_DEPTH, "groups nest more than {MAX_DEPTH} deep");
        let mut alternatives = Vec::new();
        loop {
            self.skip(true);
            let mut sequence = Vec::new();
            while let Some(items) = self.atom(depth)? {
                sequence.extend(self.repeated(items, depth > 0)?);
            }
            alternatives.push(sequence);
            let end = self.rest;
            self.skip(true);
            if !self.eat("|") {
                self.rest = end;
                return Ok(alternatives);
            }
        }
    }

    fn atom(&mut self, depth: usize) -> Result<Option<Vec<Item>>> {
        let item = if self.eat("\"") {
            let mut items = Vec::new();
            while !self.eat("\"") {
                items.push(Item::Character(escaped(self.character()?)));
            }
            return Ok(Some(items));
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Item::Character(r"[\s\S]".into())
        } else if self.eat("(") {
            let group = self.alternatives(depth + 1)?;
            self.expect(")")?;
            Item::Rule(self.add(Some(group)))
        } else if self.rest.starts_with(['<', '!']) {
            self.tokens()?
        } else if let Some(rule) = self.name() {
            Item::Rule(rule)
        } else {
            return Ok(None);
        };
        Ok(Some(vec![item]))
    }

    fn repeated(&mut self, mut items: Vec<Item>, nested: bool) -> Result<Vec<Item>> {
        loop {
            self.skip(nested);
            let (min, max) = match () {
                () if self.eat("*") => (0, None),
                () if self.eat("+") => (1, None),
                () if self.eat("?") => (0, Some(1)),
                () if self.eat("{") => self.bounds()?,
                () => return Ok(items),
            };
            items = vec![Item::Repeat { rule: self.add(Some(vec![items])), min, max }];
        }
    }

    fn bounds(&mut self) -> Result<(usize, Option<usize>)> {
        let inside = self.until('}')?;
        let count = |text: &str| {
            let count = text.trim().parse().ok().filter(|&count: &usize| count <= MAX_REPEATS);
            count.context(|| format!("expected a count of at most {MAX_REPEATS}"))
        };
        let (min, max) = inside.split_once(',').unwrap_or((inside, inside));
        let min = count(min)?;
        let max = if max.trim().is_empty() { None } else { Some(count(max)?) };
        ensure!(max.is_none_or(|max| min <= max), "a repetition's minimum is above its maximum");
        Ok((min, max))
    }

    fn class(&mut self) -> Result<Item> {
        let mut class = String::from(if self.eat("^") { "[^" } else { "[" });
        ensure!(!self.rest.starts_with(']'), "a character class is empty");
        while !self.eat("]") {
            let first = self.character()?;
            class += &escaped(first);
            if !self.rest.starts_with("-]") && self.eat("-") {
                let last = self.character()?;
                ensure!(first <= last, "the range {first:?}-{last:?} is backwards");
                class += &format!("-{}", escaped(last));
            }
        }
        Ok(Item::Character(class + "]"))
    }

    fn tokens(&mut self) -> Result<Item> {
        let not = if self.eat("!") { "^" } else { "" };
        self.expect("<")?;
        let inside = self.until('>')?;
        let listed = inside.strip_prefix('[').and_then(|ids| ids.strip_suffix(']'));
        if let Some(ids) = listed.filter(|ids| ids.chars().all(|c| matches!(c, '0'..='9' | ',' | '-'))) {
            return Ok(Item::Tokens(format!("{not}{ids}")));
        }
        let spelling = format!("<{inside}>");
        match self.tokenizer.encode(&spelling, false, true)[..] {
            [token] => Ok(Item::Tokens(format!("{not}{}", token.0))),
            _ => bail!("{spelling:?} is not one token of this model"),
        }
    }

    fn character(&mut self) -> Result<char> {
        let first = self.next()?;
        if first != '\\' {
            return Ok(first);
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            mark if mark.is_ascii_punctuation() => return Ok(mark),
            other => bail!("unknown escape {other:?}"),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let character =
            code.and_then(char::from_u32).context(|| format!("expected a character in {digits} hex digits"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    /// The rule that the next word names, which need not be defined yet.
    fn name(&mut self) -> Option<usize> {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        let (name, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        if !name.is_empty() && !self.names.contains_key(name) {
            let rule = self.add(None);
            self.names.insert(name, rule);
        }
        self.names.get(name).copied()
    }

    fn add(&mut self, rule: Option<Alternatives>) -> usize {
        self.rules.push(rule);
        self.rules.len() - 1
    }

    /// Skips blanks and comments.
    fn skip(&mut self, line_ends: bool) {
        let is_line_end = |c| c == '\r' || c == '\n';
        loop {
            self.rest = self.rest.trim_start_matches(|c| c == ' ' || c == '\t' || (line_ends && is_line_end(c)));
            if !self.eat("#") {
                return;
            }
            self.rest = self.rest.trim_start_matches(|c| !is_line_end(c));
        }
    }

    fn next(&mut self) -> Result<char> {
        let character = self.rest.chars().next().context(|| "the grammar ends inside a string or class")?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    fn until(&mut self, close: char) -> Result<&'a str> {
        let (inside, rest) = self.rest.split_once(close).context(|| format!("expected {close}"))?;
        self.rest = rest;
        Ok(inside)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        ensure!(self.eat(text), "expected {text}");
        Ok(())
    }
}

fn escaped(character: char) -> String {
    if character.is_ascii_alphanumeric() { character.into() } else { format!("\\x{{{:X}}}", u32::from(character)) }
}
