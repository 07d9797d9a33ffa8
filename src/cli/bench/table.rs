//! Prints rows as they are measured.

use serde_json::{Map, Value};

use crate::cli::say;
use crate::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Md,
    Json,
    Csv,
}

/// A header, under which the first `texts` columns stand on the left and the others on the right.
pub fn markdown_header<T: AsRef<str>>(names: &[T], texts: usize) -> Result<()> {
    markdown_row(names)?;
    say(format_args!("|{}{}", "---|".repeat(texts), "--:|".repeat(names.len() - texts)))
}

pub fn markdown_row<T: AsRef<str>>(cells: &[T]) -> Result<()> {
    let cells: Vec<_> = cells.iter().map(|cell| cell.as_ref().replace('|', "\\|").replace('\n', " ")).collect();
    say(format_args!("| {} |", cells.join(" | ")))
}

/// The members of several objects as those of one. Of two with one name, the first keeps its place.
pub fn merge<const N: usize>(objects: [Value; N]) -> Map<String, Value> {
    objects.iter().filter_map(Value::as_object).flatten().map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The members that are not lists, after a line of their names if this is the first row.
pub fn csv_row(row: &Map<String, Value>, is_first: bool) -> Result<()> {
    let columns = || row.iter().filter(|(_, value)| !value.is_array());
    if is_first {
        say(columns().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(","))?;
    }
    let cell = |(_, value): (&String, &Value)| match value {
        Value::String(text) if text.contains([',', '"', '\n', '\r']) => format!("\"{}\"", text.replace('"', "\"\"")),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    say(columns().map(cell).collect::<Vec<_>>().join(","))
}
