//! `POST /ui/markdown`: CommonMark with tables, as a flat list from which the page makes nodes.
//!
//! HTML stays text. An image becomes a link, since loading it would tell its host what the model put in the address.

use std::ops::Range;

use pulldown_cmark::{Alignment, CodeBlockKind, Event, HeadingLevel, LinkType, Options, Parser, Tag};
use serde::Serialize;

pub const MAX_TEXT_BYTES: usize = 256 << 10;
/// Elements nest no deeper. The text inside deeper ones is kept.
const MAX_DEPTH: usize = 32;

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Item {
    Text(Box<str>),
    /// A tag, with a link's address, a list's first number, a cell's alignment or a code block's language.
    Open(&'static str, Option<Box<str>>),
    Close,
}

/// What a start tag has left for its end to do.
enum Closing<'a> {
    Element,
    Delimiter(&'a str),
    Nothing,
}

pub fn parse(text: &str) -> Vec<Item> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let mut items = Vec::new();
    let mut open = Vec::new();
    let mut table = Table::default();
    let words = |words: &str| Item::Text(words.into());
    for (event, range) in Parser::new_ext(text, options).into_offset_iter() {
        match event {
            Event::Start(tag) => {
                if let Some(operator) = as_operator(text, &tag, range) {
                    items.push(words(operator));
                    open.push(Closing::Delimiter(operator));
                } else if let Some(item) = element(tag, &mut table).filter(|_| open.len() < MAX_DEPTH) {
                    items.push(item);
                    open.push(Closing::Element);
                } else {
                    open.push(Closing::Nothing);
                }
            }
            Event::End(_) => match open.pop() {
                Some(Closing::Element) => items.push(Item::Close),
                Some(Closing::Delimiter(operator)) => items.push(words(operator)),
                Some(Closing::Nothing) | None => {}
            },
            Event::Code(code) => items.extend([Item::Open("code", None), words(&code), Item::Close]),
            Event::Rule => items.extend([Item::Open("hr", None), Item::Close]),
            Event::SoftBreak | Event::HardBreak => items.extend([Item::Open("br", None), Item::Close]),
            Event::TaskListMarker(is_done) => items.push(words(if is_done { "☑ " } else { "☐ " })),
            Event::Text(text)
            | Event::Html(text)
            | Event::InlineHtml(text)
            | Event::InlineMath(text)
            | Event::DisplayMath(text)
            | Event::FootnoteReference(text) => items.push(words(&text)),
        }
    }
    items
}

/// CommonMark reads `x**2 + y**2` and `2*3 + 4*5` as emphasis, which loses the operators. Nobody means stars as
/// emphasis that start inside one word and end inside another.
fn as_operator<'a>(text: &'a str, tag: &Tag, range: Range<usize>) -> Option<&'a str> {
    let width = match tag {
        Tag::Emphasis => 1,
        Tag::Strong => 2,
        _ => return None,
    };
    let follows_operand = text[..range.start].ends_with(|c: char| c.is_ascii_alphanumeric() || c == ')');
    let precedes_operand = text[range.end..].starts_with(|c: char| c.is_ascii_alphanumeric() || c == '(');
    let spans_words = text[range.clone()].contains([' ', '+', '-', '/', '=']);
    (follows_operand && precedes_operand && spans_words).then(|| &text[range.start..][..width])
}

/// The place in the latest table.
#[derive(Default)]
struct Table {
    alignments: Vec<Alignment>,
    column: usize,
    is_head: bool,
}

fn element(tag: Tag, table: &mut Table) -> Option<Item> {
    let plain = |name| Some(Item::Open(name, None));
    let with = |name, detail: &str| Some(Item::Open(name, Some(detail.into())));
    match tag {
        Tag::Paragraph | Tag::HtmlBlock => plain("p"),
        // The page's own title is its `h1`.
        Tag::Heading { level: HeadingLevel::H1, .. } => plain("h2"),
        Tag::Heading { level: HeadingLevel::H2, .. } => plain("h3"),
        Tag::Heading { level: HeadingLevel::H3, .. } => plain("h4"),
        Tag::Heading { level: HeadingLevel::H4, .. } => plain("h5"),
        Tag::Heading { .. } => plain("h6"),
        Tag::BlockQuote(_) => plain("blockquote"),
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => with("pre", info.split(' ').next().unwrap_or_default()),
        Tag::CodeBlock(CodeBlockKind::Indented) => plain("pre"),
        Tag::List(Some(first)) => with("ol", &first.to_string()),
        Tag::List(None) => plain("ul"),
        Tag::Item => plain("li"),
        Tag::Emphasis => plain("em"),
        Tag::Strong => plain("strong"),
        Tag::Strikethrough => plain("del"),
        Tag::Link { link_type: LinkType::Email, dest_url, .. } => with("a", &format!("mailto:{dest_url}")),
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } if is_safe(&dest_url) => with("a", &dest_url),
        Tag::Table(alignments) => {
            table.alignments = alignments;
            plain("table")
        }
        Tag::TableHead | Tag::TableRow => {
            table.column = 0;
            table.is_head = tag == Tag::TableHead;
            plain("tr")
        }
        Tag::TableCell => {
            let alignment = match table.alignments.get(table.column) {
                Some(Alignment::Center) => "center",
                Some(Alignment::Right) => "right",
                _ => "left",
            };
            table.column += 1;
            with(if table.is_head { "th" } else { "td" }, alignment)
        }
        _ => None,
    }
}

fn is_safe(address: &str) -> bool {
    let scheme = address.split_once(':').unwrap_or_default().0;
    ["http", "https", "mailto"].iter().any(|safe| scheme.eq_ignore_ascii_case(safe))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> String {
        let show = |item| match item {
            Item::Text(text) => text.into(),
            Item::Open(tag, None) => format!("{tag}{{"),
            Item::Open(tag, Some(detail)) => format!("{tag} {detail}{{"),
            Item::Close => "}".to_owned(),
        };
        parse(text).into_iter().map(show).collect()
    }

    #[test]
    fn operators_stay_and_emphasis_inside_a_word_does_too() {
        for formula in ["x**2 + y**2", "2*3 + 4*5", "a**n+b**n = c**n", "f(x)*2 - g*(y)"] {
            assert_eq!(outline(formula), format!("p{{{formula}}}"));
        }
        assert_eq!(
            outline("un**believ**able *a b*c 这**很 好**吧"),
            "p{unstrong{believ}able em{a b}c 这strong{很 好}吧}"
        );
    }

    #[test]
    fn only_the_web_and_mail_are_linked() {
        let text = "[a](JavaScript:x) [b](/slots) [c](HTTP://h) <me@h.org> [d](data:text/html,x)";
        assert_eq!(outline(text), "p{a b a HTTP://h{c} a mailto:me@h.org{me@h.org} d}");
    }

    #[test]
    fn deep_nesting_is_flattened_and_keeps_its_text() {
        let expected = format!("{}deep{}", "blockquote{".repeat(MAX_DEPTH), "}".repeat(MAX_DEPTH));
        assert_eq!(outline(&(">".repeat(10_000) + "deep")), expected);
    }
}
