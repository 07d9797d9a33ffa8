//! llama-server's presets: an INI file with a section of flags for each model, and `[*]` for all.

use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

use crate::cli::flags::switch;
use crate::cli::read_text;
use crate::error::{Context, Result, bail, ensure};

const GLOBAL: &str = "*";
/// The flags that make a preset a model of its own, or name it. No other model takes them over.
pub const OWN_FLAGS: [&str; 5] = ["model", "hf-repo", "hf-file", "alias", "tags"];
/// How the names start of the flags that are the server's, and no model's.
const SERVER_FLAGS: [&str; 9] =
    ["host", "port", "api-", "cors-", "timeout", "models-", "log-", "verbosity", "list-devices"];

/// Flags with their values. A switch and its `no-` form count as one flag.
#[derive(Debug, Clone, Default)]
pub struct FlagList(Vec<(String, Option<String>)>);

fn positive(name: &str) -> &str {
    name.strip_prefix("no-").unwrap_or(name)
}

pub fn is_server_flag(name: &str) -> bool {
    SERVER_FLAGS.iter().any(|start| positive(name).starts_with(start))
}

fn takes_value(flag: &Arg) -> bool {
    flag.get_action().takes_values()
}

impl FlagList {
    pub fn of_command_line(command: &Command, matches: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        for flag in command.get_arguments() {
            let id = flag.get_id().as_str();
            if let Some(name) = flag.get_long()
                && matches.value_source(id) == Some(ValueSource::CommandLine)
            {
                let values = matches.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy().into());
                flags.extend(values.map(|value| (name.to_owned(), takes_value(flag).then_some(value))));
            }
        }
        Self(flags)
    }

    /// These, but for those that `stronger` has too, and then all of those.
    pub fn under(&self, stronger: &Self) -> Self {
        let is_kept = |name: &str| stronger.0.iter().all(|(other, _)| positive(other) != positive(name));
        Self([self.filtered(is_kept).0, stronger.0.clone()].concat())
    }

    pub fn filtered(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, _)| is_kept(name)).cloned().collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find(|(own, _)| own == name)?.1.as_deref()
    }

    /// As a command line has them.
    pub fn words(&self) -> Vec<String> {
        let word = |(name, value): &(String, Option<String>)| match value.as_deref() {
            Some(OFF) => None,
            Some(value) => Some(format!("--{name}={value}")),
            None => Some(format!("--{name}")),
        };
        self.0.iter().filter_map(word).collect()
    }
}

/// The value of a switch that is turned off and has no opposite. No line of a file can hold it.
const OFF: &str = "\n";

#[derive(Debug, Clone, Default)]
pub struct Preset {
    pub name: String,
    pub flags: FlagList,
    pub loads_at_start: Option<bool>,
    /// Whether the cached models that it names are left out of the lists.
    pub hides_cached: Option<bool>,
}

#[derive(Debug, Default)]
pub struct Presets {
    pub global: Preset,
    pub models: Vec<Preset>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Author {
    User,
    /// Its presets can neither name this machine's files nor configure the server.
    Repository,
}

impl Presets {
    pub fn read(path: &Path, author: Author, command: &Command) -> Result<Self> {
        Self::parse(&read_text(path)?, author, command).map_err(|error| error.during(path.display()))
    }

    fn parse(text: &str, author: Author, command: &Command) -> Result<Self> {
        let mut presets = Self::default();
        let mut current = &mut presets.global;
        for (line, number) in text.split(['\n', '\r']).map(without_comment).zip(1..) {
            let outcome = match line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim) {
                Some(GLOBAL) => {
                    current = &mut presets.global;
                    Ok(())
                }
                Some(name) => {
                    ensure!(!name.is_empty(), "line {number}: a section needs a name");
                    let is_new = presets.models.iter().all(|preset| preset.name != name);
                    ensure!(is_new, "line {number}: there is a section [{name}] already");
                    presets.models.push(Preset { name: name.into(), ..Preset::default() });
                    current = presets.models.last_mut().expect("one was just added");
                    Ok(())
                }
                None if line.is_empty() => Ok(()),
                None => current.set(line, author, command),
            };
            outcome.map_err(|error| error.during(format_args!("line {number}")))?;
        }
        Ok(presets)
    }
}

/// A comment starts with `;` or `#`, at the start of a line or after a space.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&at: &usize| at == 0 || line[..at].ends_with([' ', '\t']);
    line[..line.match_indices([';', '#']).map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim()
}

impl Preset {
    fn set(&mut self, line: &str, author: Author, command: &Command) -> Result<()> {
        let (key, value) = line.split_once('=').context(|| "write [NAME] or KEY = VALUE")?;
        let key = key.trim().trim_start_matches('-');
        let value = value.trim();
        let is_on = || switch(value).map_err(|error| error.during(key));
        match key {
            "version" => ensure!(value == "1", "version {value} is not known: only 1 is"),
            "load-on-startup" => self.loads_at_start = Some(is_on()?),
            "dedup-cache-models" => self.hides_cached = Some(is_on()?),
            // No model is stopped by force.
            "stop-timeout" => {}
            _ => {
                let flag = find_flag(command, key).context(|| format!("{key} is no flag of `segno serve`"))?;
                let name = flag.get_long().unwrap_or_default();
                let mut kinds = flag.get_value_names().into_iter().flatten();
                let is_local = name != "hf-file" && kinds.any(|kind| kind.contains("FILE") || kind.contains("DIR"));
                if author == Author::Repository && (is_local || is_server_flag(name) || name == "hf-token") {
                    bail!("{key} is not allowed in a repository's presets");
                }
                let setting = match takes_value(flag) {
                    true => (name.into(), Some(value.into())),
                    false if is_on()? => (name.into(), None),
                    false => opposite(command, name).map_or((name.into(), Some(OFF.into())), |other| (other, None)),
                };
                self.flags = self.flags.under(&FlagList(vec![setting]));
            }
        }
        Ok(())
    }
}

/// By any of its spellings, or by its variable.
fn find_flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let name = key.replace('_', "-");
    command.get_arguments().find(|flag| {
        let mut longs = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        longs.any(|long| long == name)
            || flag.get_short().is_some_and(|short| short.to_string() == key)
            || flag.get_env().is_some_and(|variable| variable == key)
    })
}

fn opposite(command: &Command, name: &str) -> Option<String> {
    let other = name.strip_prefix("no-").map_or_else(|| format!("no-{name}"), String::from);
    find_flag(command, &other).filter(|flag| !takes_value(flag)).map(|_| other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, author: Author) -> Result<Presets> {
        Presets::parse(text, author, &super::super::command())
    }

    #[test]
    fn keys_are_flags_in_any_spelling_and_a_section_overrides_the_global_one() {
        let text = "version = 1\n; a comment\n[*]\nc = 8192\nswa-full = true\nmetrics = on\n\n[ o/r:Q8_0 ] # more\n\
            LLAMA_ARG_CTX_SIZE = 4096 ; less\nswa-full = 0\nno-metrics = 1\nsamplers = top_k;min_p\nno-slots = false\n\
            load-on-startup = true";
        let Presets { global, models } = parse(text, Author::User).unwrap();
        assert_eq!((models[0].name.as_str(), models[0].loads_at_start), ("o/r:Q8_0", Some(true)));
        assert_eq!(global.flags.words(), ["--ctx-size=8192", "--swa-full", "--metrics"]);
        let expected = ["--ctx-size=4096", "--no-metrics", "--samplers=top_k;min_p", "--slots"];
        assert_eq!(global.flags.under(&models[0].flags).words(), expected);
    }

    #[test]
    fn what_is_not_understood_or_not_allowed_is_refused_with_its_line() {
        for (text, author, cause) in [
            ("[a]\nctx = 1", Author::User, "line 2: ctx is no flag"),
            ("[a]\n\nmetrics", Author::User, "line 3: write"),
            ("[a]\nmetrics = maybe", Author::User, "line 2: metrics: write true or false"),
            ("[a]\n[a]", Author::User, "line 2: there is a section"),
            ("[a]\nm = /a.gguf", Author::Repository, "not allowed"),
            ("[a]\nslot-save-path = /a", Author::Repository, "not allowed"),
            ("[a]\ngrammar-file = /a", Author::Repository, "not allowed"),
            ("host = 0.0.0.0", Author::Repository, "not allowed"),
        ] {
            let message = parse(text, author).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
