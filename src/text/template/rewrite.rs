//! Changes to a template's source that keep what it writes.

/// A block tag, and the text up to the next one.
struct Tag<'a> {
    /// `-` or `+`, if it has one, on each side.
    trims: [&'a str; 2],
    code: String,
    text: &'a str,
}

impl<'a> Tag<'a> {
    /// From what follows a `{%`.
    fn parse(source: &'a str) -> Option<Self> {
        let (inside, text) = source.split_once("%}")?;
        let code = inside.trim_start_matches(['-', '+']);
        let left = &inside[..inside.len() - code.len()];
        let code = code.trim_end_matches(['-', '+']);
        Some(Self { trims: [left, &inside[left.len() + code.len()..]], code: code.into(), text })
    }

    fn keyword(&self) -> &str {
        self.code.split_whitespace().next().unwrap_or_default()
    }

    fn is_followed_by_nothing(&self) -> bool {
        self.text.is_empty() || self.trims[1] == "-" && self.text.trim().is_empty()
    }
}

/// Jinja reads every line end as `\n`.
pub fn prepare(source: &str) -> String {
    let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
    let mut pieces = source.split("{%");
    let start = pieces.next().unwrap_or_default();
    let Some(mut tags) = pieces.map(Tag::parse).collect::<Option<Vec<_>>>() else { return source };
    for index in 0..tags.len() {
        end_search_early(&mut tags[index..]);
    }
    let tags = tags.iter().map(|Tag { trims: [left, right], code, text }| {
        format!("{{%{left}{}{right}%}}{text}", without_extensions(code.trim()).unwrap_or_else(|| code.clone()))
    });
    [start.to_owned()].into_iter().chain(tags).collect()
}

/// Whether the code is `name.attribute`.
fn is_attribute(code: &str) -> bool {
    code.split('.').count() == 2 && code.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
}

/// transformers adds a `generation` block that only matters in training. And a list in a namespace can be changed in
/// Python, where here it has to be replaced.
fn without_extensions(code: &str) -> Option<String> {
    match code {
        "generation" => return Some(" if true ".into()),
        "endgeneration" => return Some(" endif ".into()),
        _ => {}
    }
    let (target, value) = code.strip_prefix("set ")?.split_once(" = ")?;
    if let Some(list) = value.strip_suffix(".pop(0)").filter(|list| is_attribute(list)) {
        return Some(format!(" set {target} = {list}[0] %}}{{% set {list} = {list}[1:] | list "));
    }
    let (list, item) = value.strip_suffix(')')?.split_once(".append(").filter(|(list, _)| is_attribute(list))?;
    Some(format!(" set {list} = ({list} + [{item}]) | list "))
}

/// Templates that may not use `break` search with a flag, and go on through all messages for each message. If `tags`
/// start with a loop that does nothing once its flag is set, this makes it stop there.
fn end_search_early(tags: &mut [Tag]) -> Option<()> {
    let [start, test, ..] = &*tags else { return None };
    let flag =
        test.code.trim().strip_prefix("if ").filter(|_| start.keyword() == "for" && start.is_followed_by_nothing())?;
    let mut depth = 0;
    let mut branches = Vec::new();
    let end = (1..tags.len()).find(|&index| {
        match tags[index].keyword() {
            "if" | "for" => depth += 1,
            "endif" | "endfor" => depth -= 1,
            "elif" | "else" if depth == 1 => branches.push(index),
            _ => {}
        }
        depth == 0
    })?;
    if tags.get(end + 1)?.keyword() != "endfor" || !tags[end].is_followed_by_nothing() {
        return None;
    }
    if is_attribute(flag) && branches.first() == Some(&2) && test.is_followed_by_nothing() {
        tags[1].code += "%}{% break ";
    } else if flag.strip_prefix("not ").is_some_and(is_attribute) && branches.is_empty() {
        tags[end].code = " else %}{% break %}{% endif ".into();
    }
    Some(())
}
