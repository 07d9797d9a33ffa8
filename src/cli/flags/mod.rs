//! llama-server's flags that need no code of their own: switches, defaults for requests, and those that are ignored or
//! refused.

mod table;

use std::collections::HashMap;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::{Value, json};

use self::table::{DEFAULTS, IGNORED, REFUSED, SERVER_ONLY, SWITCHES};
use super::read_text;
use crate::error::{Context, Result, bail, ensure};
use crate::server::Settings;

/// A flag as the table writes it: its spellings, then `=VALUE` if it takes one (`=?` if it may), then its variable.
struct Spec {
    names: Vec<&'static str>,
    value: Option<&'static str>,
    variable: Option<&'static str>,
}

impl Spec {
    fn new(text: &'static str) -> Self {
        let words = || text.split(' ');
        Self {
            names: words().filter(|word| word.starts_with('-')).map(|word| word.trim_start_matches('-')).collect(),
            value: words().find_map(|word| word.strip_prefix('=')),
            variable: words().find(|word| !word.starts_with(['-', '='])),
        }
    }

    fn id(&self) -> &'static str {
        self.names[0]
    }

    fn arg(&self) -> Arg {
        let mut arg = Arg::new(self.id()).long(self.id()).env(self.variable);
        for &name in &self.names[1..] {
            arg = if let [letter] = name.as_bytes() { arg.short(char::from(*letter)) } else { arg.visible_alias(name) };
        }
        match self.value {
            None => arg.action(ArgAction::SetTrue).value_parser(switch),
            Some("?") => arg.action(ArgAction::Append).num_args(0..).default_missing_value(""),
            Some(name) => arg.action(ArgAction::Append).value_name(name).allow_hyphen_values(true),
        }
    }
}

/// A truth value as llama-server's variables give it.
pub fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "on" | "enabled" | "yes" => Ok(true),
        "false" | "0" | "off" | "disabled" | "no" | "" => Ok(false),
        _ => bail!("write true or false"),
    }
}

/// The values of the flags that were given, by their first spelling.
#[derive(Debug)]
pub struct TableFlags<const IS_SERVER: bool>(HashMap<&'static str, Vec<String>>);

pub type Flags = TableFlags<true>;
/// Without those of [`SERVER_ONLY`].
pub type ChatFlags = TableFlags<false>;

fn unsupported() -> impl Iterator<Item = (Spec, Option<&'static str>)> {
    let refused = REFUSED.iter().flat_map(|(why, flags)| flags.iter().map(|flag| (Spec::new(flag), Some(*why))));
    IGNORED.iter().map(|flag| (Spec::new(flag), None)).chain(refused)
}

impl<const IS_SERVER: bool> clap::Args for TableFlags<IS_SERVER> {
    fn augment_args(mut command: Command) -> Command {
        for (on, off, _, help) in SWITCHES.into_iter().filter(|row| Self::takes(row.0)) {
            let on = Spec::new(on);
            let off = Spec::new(off);
            let help_of = |arg: Arg| arg.help_heading("Switches, each with a --no- form");
            command = command.arg(help_of(on.arg()).help(help).overrides_with(off.id())).arg(off.arg().hide(true));
        }
        for (flag, _, help) in DEFAULTS.into_iter().filter(|row| Self::takes(row.0)) {
            command = command.arg(Spec::new(flag).arg().help(help).help_heading("Defaults for requests"));
        }
        command.args(unsupported().map(|(spec, _)| spec.arg().hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const IS_SERVER: bool> clap::FromArgMatches for TableFlags<IS_SERVER> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let switches =
            SWITCHES.iter().flat_map(|(on, off, ..)| [on, off]).chain(DEFAULTS.iter().map(|(flag, ..)| flag));
        let given = |spec: Spec| {
            let id = spec.id();
            // The flags before these have been taken out of the matches.
            let values = matches.try_get_raw(id).ok()??.map(|value| value.to_string_lossy().into_owned());
            (matches.value_source(id) != Some(ValueSource::DefaultValue)).then(|| (id, values.collect()))
        };
        let specs = switches.map(|flag| Spec::new(flag)).chain(unsupported().map(|(spec, _)| spec));
        let mut flags: HashMap<_, _> = specs.filter_map(given).collect();
        // A switch's variable has a form with NO_, whose presence turns it off unless the command line has a say.
        for (on, off) in
            SWITCHES.iter().filter(|row| Self::takes(row.0)).map(|row| (Spec::new(row.0), Spec::new(row.1)))
        {
            let is_negated =
                on.variable.is_some_and(|name| std::env::var_os(name.replace("_ARG_", "_ARG_NO_")).is_some());
            if is_negated && matches.value_source(on.id()) != Some(ValueSource::CommandLine) {
                flags.insert(off.id(), vec!["true".into()]);
            }
        }
        Ok(Self(flags))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl<const IS_SERVER: bool> TableFlags<IS_SERVER> {
    fn takes(flag: &'static str) -> bool {
        IS_SERVER || !SERVER_ONLY.contains(&Spec::new(flag).id())
    }

    fn last(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.last().map(String::as_str)
    }

    /// The state of one of [`SWITCHES`].
    pub fn is_on(&self, name: &str) -> bool {
        let (_, off, default, _) = SWITCHES.iter().find(|row| Spec::new(row.0).id() == name).expect("it is a switch");
        let state = |name| self.last(name).and_then(|text| switch(text).ok());
        state(Spec::new(off).id()).map(|off| !off).or(state(name)).unwrap_or(*default)
    }

    /// Refuses what would change results if it were ignored, and returns the rest.
    pub fn ignored(&self) -> Result<Vec<String>> {
        let mut ignored = Vec::new();
        for (spec, refusal) in unsupported() {
            let is_given = |value: &&str| spec.value.is_some() || switch(value).unwrap_or(true);
            match (self.last(spec.id()).filter(is_given), refusal) {
                (Some(_), Some(why)) => bail!("--{} is not supported: {why}", spec.id()),
                (Some(_), None) => ignored.push(format!("--{}", spec.id())),
                (None, _) => {}
            }
        }
        Ok(ignored)
    }

    /// Warns in one line of those that are [`Self::ignored`].
    pub fn check(&self) -> Result<()> {
        let ignored = self.ignored()?;
        if !ignored.is_empty() {
            tracing::warn!("these flags have no effect in segno: {}", ignored.join(", "));
        }
        Ok(())
    }

    /// The fields that a request has unless it says otherwise.
    pub fn request_defaults(&self) -> Result<Value> {
        let mut fields = json!({"cache_prompt": self.is_on("cache-prompt")});
        for (flag, field, _) in DEFAULTS {
            let spec = Spec::new(flag);
            let Some(values) = self.0.get(spec.id()) else { continue };
            let checked = field_value(&spec, values).and_then(|value| {
                match field.split_once('.') {
                    Some(_) if value.is_null() => {}
                    Some((outer, inner)) => fields[outer][inner] = value,
                    None => fields[field] = value,
                }
                Settings::default().overridden(&fields)
            });
            checked.map_err(|error| error.during(format_args!("--{}", spec.id())))?;
        }
        // Each family of templates has its own name for it.
        let preserves = self.is_on("reasoning-preserve");
        for (name, value) in [
            ("preserve_thinking", preserves),
            ("clear_thinking", !preserves),
            ("truncate_history_thinking", !preserves),
        ] {
            if fields["chat_template_kwargs"][name].is_null() {
                fields["chat_template_kwargs"][name] = value.into();
            }
        }
        Ok(fields)
    }
}

fn field_value(spec: &Spec, values: &[String]) -> Result<Value> {
    let last = values.last().map_or("", String::as_str);
    let parse = |text: &str| serde_json::from_str::<Value>(text).context(|| "it is not valid JSON");
    let unescape = |text: &String| text.replace("\\n", "\n").replace("\\t", "\t");
    Ok(match (spec.id(), spec.value) {
        (_, None) => switch(last)?.into(),
        (_, Some("N")) => last.trim().parse::<f64>().ok().filter(|n| n.is_finite()).context(|| "give a number")?.into(),
        (_, Some("JSON")) => parse(last)?,
        ("grammar-file", _) => {
            let grammar = read_text(Path::new(last))?;
            ensure!(!grammar.trim().is_empty(), "{last} is empty");
            grammar.into()
        }
        ("json-schema-file", _) => {
            let schema = parse(&read_text(Path::new(last))?)?;
            ensure!(!schema.is_null(), "{last} holds no schema");
            schema
        }
        ("samplers", _) => last.split([';', ',']).collect(),
        ("reasoning", _) if last == "auto" => Value::Null,
        ("reasoning", _) => switch(last)?.into(),
        ("reverse-prompt", _) => values.iter().map(unescape).collect(),
        ("dry-sequence-breaker", _) => values.iter().filter(|text| *text != "none").map(unescape).collect(),
        ("logit-bias", _) => {
            let bias = |text: &String| {
                let (token, bias) = text.split_at(text.find(['+', '-'])?);
                // Minus infinity has no JSON form and becomes null, which bans.
                Some(json!([token.parse::<u32>().ok()?, bias.parse::<f64>().ok()?.min(f64::MAX)]))
            };
            values
                .iter()
                .map(bias)
                .collect::<Option<_>>()
                .context(|| "write a token id and a signed bias, as in 15043+1")?
        }
        _ => last.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_flag_of_the_table_in_its_section() {
        let sections: Vec<_> = include_str!("../../../docs/flags.md").split("\n## ").collect();
        let honoured = SWITCHES.iter().map(|row| row.0).chain(DEFAULTS.iter().map(|row| row.0));
        let others = unsupported().map(|(spec, refusal)| (spec, if refusal.is_some() { "Refused" } else { "Ignored" }));
        for (spec, title) in honoured.map(|flag| (Spec::new(flag), "Honoured")).chain(others) {
            let is_listed =
                |section: &&str| section.starts_with(title) && section.contains(&format!("`--{}`", spec.id()));
            assert!(sections.iter().any(is_listed), "docs/flags.md lacks --{} under {title}", spec.id());
        }
    }
}
