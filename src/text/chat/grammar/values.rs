//! The rules for a value under a schema, in JSON and the notations that resemble it. Keys come in any order: a rule's
//! parameter has a bit for each one that has been written.

use serde_json::{Map, Value};

use super::writer::{BLANKS, Writer, quote};
use crate::text::chat::form::Arguments;
use crate::text::chat::schema::{Branch, Kind};

/// The bits of a parameter. Further keys are neither demanded nor kept from coming twice.
pub const TRACKED_KEYS: usize = 64;
/// What nests deeper may be any value.
pub const MAX_DEPTH: usize = 48;
/// A greater bound on a list's length is left out.
const MAX_COUNTED_ITEMS: u64 = 1024;
/// zod bounds every integer by this, which forbids nothing that a model writes.
const SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;
const STRING_KEYWORDS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

/// An alternative that is taken once for the key with this index, and goes on to `next`.
pub fn keyed(index: usize, start: &str, next: &str) -> String {
    if index < TRACKED_KEYS {
        format!("{start} {next}::set_bit({index}) %if bit_clear({index})")
    } else {
        format!("{start} {next}::_")
    }
}

/// The condition that the first `required` keys have been written.
pub fn if_complete(required: usize) -> String {
    if required == 0 { String::new() } else { format!("%if is_ones([0:{}])", required.min(TRACKED_KEYS)) }
}

/// `item` as often as a list's schema allows, with `between` between two.
pub fn repeated(branch: &Branch, item: &str, between: &str) -> String {
    let bound = |keyword| branch.get(keyword).as_u64().filter(|&count| count <= MAX_COUNTED_ITEMS);
    let least = bound("minItems").unwrap_or(0);
    let more = match bound("maxItems").filter(|&most| most >= least) {
        Some(0) => return String::new(),
        Some(1) => String::new(),
        Some(most) => format!("({between} {item}){{{},{}}}", least.saturating_sub(1), most - 1),
        None => format!("({between} {item}){{{},}}", least.saturating_sub(1)),
    };
    format!("({item} {more}){}", if least == 0 { "?" } else { "" })
}

/// The spellings of a value that is no string, list or object.
pub fn constant(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("/null|None/".into()),
        Value::Bool(true) => Some("/[tT]rue/".into()),
        Value::Bool(false) => Some("/[fF]alse/".into()),
        Value::Number(number) => Some(quote(&number.to_string())),
        _ => None,
    }
}

impl Writer<'_> {
    /// The arguments of a tool.
    pub fn arguments(&mut self, notation: &Arguments, schema: &Value) -> String {
        self.once(&format!("arguments {notation:?}"), schema, |writer, _| {
            let brackets = if *notation == Arguments::Python { ["(", ")"] } else { ["{", "}"] };
            let branches = writer.resolver.branches(schema);
            branches.iter().map(|branch| writer.object(notation, branch, brackets)).collect::<Vec<_>>().join(" | ")
        })
    }

    fn value(&mut self, notation: &Arguments, schema: &Value) -> String {
        let schema = if self.depth < MAX_DEPTH && schema.is_object() { schema } else { &Value::Null };
        self.once(&format!("value {notation:?}"), schema, |writer, _| {
            let mut choices = Vec::new();
            for branch in writer.resolver.branches(schema) {
                choices.extend(branch.kinds().into_iter().map(|kind| writer.of_kind(notation, &branch, kind)));
            }
            choices.join(" | ")
        })
    }

    pub fn of_kind(&mut self, notation: &Arguments, branch: &Branch, kind: Kind) -> String {
        let listed = branch.listed().into_iter().flatten().filter(|value| Kind::of(value) == kind);
        let spell = |value: &Value| value.as_str().map(|text| self.quoted(notation, text)).or(constant(value));
        let listed: Vec<String> = listed.filter_map(spell).collect();
        if !listed.is_empty() {
            return self.rule(&listed.join(" | "));
        }
        let mut limited = |keywords: &[&str]| {
            let says_something = |value: &Value| value.as_f64().is_none_or(|bound| bound.abs() < SAFE_INTEGER);
            let limits =
                branch.0.iter().filter(|(key, value)| keywords.contains(&key.as_str()) && says_something(value));
            let mut schema = Map::from_iter([("type".to_owned(), kind.name().into())]);
            schema.extend(limits.map(|(key, value)| (key.clone(), value.clone())));
            (schema.len() > 1).then(|| self.schema(schema.into()))
        };
        match kind {
            Kind::String if *notation == Arguments::Json => limited(&STRING_KEYWORDS).unwrap_or("STRING".into()),
            Kind::String => self.any_string(notation),
            Kind::Integer => limited(&NUMBER_KEYWORDS).unwrap_or("INTEGER".into()),
            Kind::Number => limited(&NUMBER_KEYWORDS).unwrap_or("NUMBER".into()),
            Kind::Boolean => "/[tT]rue|[fF]alse/".into(),
            Kind::Null => "/null|None/".into(),
            Kind::Array => self.array(notation, branch),
            Kind::Object => self.object(notation, branch, ["{", "}"]),
        }
    }

    fn any_string(&mut self, notation: &Arguments) -> String {
        let own = match notation {
            Arguments::Json => return "STRING".into(),
            Arguments::Bare(mark) => format!("| {} {}", self.markup(mark), self.until(mark)),
            _ => String::new(),
        };
        self.rule(&format!("STRING | SINGLE_QUOTED {own}"))
    }

    /// This string, in each of the notation's quotes.
    fn quoted(&mut self, notation: &Arguments, text: &str) -> String {
        let mut spellings = plainly_quoted(notation, text);
        if let Arguments::Bare(mark) = notation {
            let mark = self.markup(mark);
            spellings.push(format!("{mark} {} {mark}", quote(text)));
        }
        format!("({})", spellings.join(" | "))
    }

    fn array(&mut self, notation: &Arguments, branch: &Branch) -> String {
        let comma = format!("\",\" {BLANKS}");
        let tuple = branch.get("prefixItems").as_array().or(branch.get("items").as_array());
        let items = match tuple.filter(|tuple| !tuple.is_empty()) {
            Some(tuple) => {
                let items: Vec<_> =
                    tuple.iter().map(|item| format!("{} {BLANKS}", self.value(notation, item))).collect();
                let rest = Some(branch.get("items")).filter(|rest| rest.is_object());
                let rest = rest.map(|rest| format!("({comma} {} {BLANKS})*", self.value(notation, rest)));
                format!("{} {}", items.join(&format!(" {comma} ")), rest.unwrap_or_default())
            }
            None => repeated(branch, &format!("{} {BLANKS}", self.value(notation, branch.get("items"))), &comma),
        };
        self.rule(&format!("\"[\" {BLANKS} {items} \"]\""))
    }

    fn object(&mut self, notation: &Arguments, branch: &Branch, [open, close]: [&str; 2]) -> String {
        self.once(&format!("object {open} {notation:?}"), &branch.0.clone().into(), |writer, name| {
            let (properties, required) = branch.properties();
            let has_bare_keys = open == "(" || matches!(notation, Arguments::Bare(_));
            let sign = if open == "(" { "=" } else { ":" };
            let after = format!("{name}_after");
            let mut members = Vec::new();
            let mut taken = Vec::new();
            for (index, &(key, schema)) in properties.iter().enumerate() {
                let mut keys = vec![format!("{} {BLANKS} \"{sign}\"", writer.quoted(notation, key))];
                taken.extend(plainly_quoted(notation, key));
                if has_bare_keys && !key.contains([',', '{', '}', '\n', '"', '\'']) && !key.contains(sign) {
                    keys.push(quote(&format!("{key}{sign}")));
                    taken.push(quote(&format!("{key}{sign}")));
                }
                let member = format!("({}) {BLANKS} {} {BLANKS}", keys.join(" | "), writer.value(notation, schema));
                members.push(keyed(index, &member, &after));
            }
            let other = branch.others().map(|schema| {
                let mut other = |key: &str| match taken.is_empty() {
                    true => writer.terminal(key),
                    false => writer.terminal(&format!("({key}) & ~({})", taken.join(" | "))),
                };
                let quoted = other(if *notation == Arguments::Json { "STRING" } else { "STRING | SINGLE_QUOTED" });
                let mut keys = vec![format!("{quoted} {BLANKS} \"{sign}\"")];
                if has_bare_keys {
                    keys.push(other(&format!(r#"/[^\s,{{}}()"'<:=][^,{{}}\n":=]{{0,127}}/ "{sign}""#)));
                }
                if matches!(notation, Arguments::Bare(_)) && properties.is_empty() {
                    keys.push(format!("{} \"{sign}\"", writer.any_string(notation)));
                }
                format!("({}) {BLANKS} {} {BLANKS}", keys.join(" | "), writer.value(notation, schema))
            });
            if properties.is_empty() {
                let members = other.map(|member| format!("({member} (\",\" {BLANKS} {member})*)?"));
                return format!("\"{open}\" {BLANKS} {} \"{close}\"", members.unwrap_or_default());
            }
            let is_bounded = other.is_none() && properties.len() <= TRACKED_KEYS;
            let if_more = if is_bounded { format!("%if bit_count_lt(_, {})", properties.len()) } else { String::new() };
            members.extend(other.map(|member| format!("{member} {after}::_")));
            writer.define(&format!("{name}_member::_"), &members.join(" | "));
            let more = format!("\",\" {BLANKS} {name}_member::_ {if_more} | \"{close}\" {}", if_complete(required));
            writer.define(&format!("{after}::_"), &more);
            let empty = if required == 0 { format!("| \"{close}\"") } else { String::new() };
            format!("\"{open}\" {BLANKS} ({name}_member::0x0 {empty})")
        })
    }
}

fn plainly_quoted(notation: &Arguments, text: &str) -> Vec<String> {
    let mut spellings = vec![quote(&Value::from(text).to_string())];
    if *notation != Arguments::Json && !text.contains(['\'', '\\']) {
        spellings.push(quote(&format!("'{text}'")));
    }
    spellings
}
