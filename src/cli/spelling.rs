//! Rewrites llama.cpp's way of writing a command line into clap's.

use std::ffi::OsString;

use clap::error::ErrorKind;

/// Makes `serve` the command when none is given, and gives flags such as `-ngl` a second dash. Values are left alone.
pub fn normalise(cli: &clap::Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<OsString> = words.into_iter().collect();
    let first = words.get(1).map(|word| word.to_string_lossy().into_owned()).unwrap_or_default();
    if first == "--usage" {
        words[1] = "--help".into();
    } else if words.len() == 1
        || first.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&first.as_str())
    {
        words.insert(1, "serve".into());
    }
    let Some(mut command) = words.get(1).and_then(|name| cli.find_subcommand(name)).cloned() else { return words };
    command.build();
    let mut is_value = false;
    for word in &mut words[2..] {
        let Some(text) = word.to_str().filter(|text| !std::mem::take(&mut is_value) && text.starts_with('-')) else {
            is_value = false;
            continue;
        };
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let name = name.trim_start_matches('-').replace('_', "-");
        let named = |flag: &&clap::Arg| {
            flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).any(|long| long == name)
        };
        let short = |flag: &&clap::Arg| flag.get_short().is_some_and(|short| name == short.to_string());
        let Some(flag) = command.get_arguments().find(|flag| named(flag) || short(flag)) else { continue };
        is_value = value.is_none() && flag.get_num_args().is_some_and(|count| count.min_values() > 0);
        if named(&flag) {
            *word = value.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into();
        }
    }
    words
}

/// The error for the first unknown flag among normalised words that is close to a known one. Clap would read `-ngll`
/// as `-n gll`, and knows nothing of the flags that have one dash.
pub fn mistyped(cli: &clap::Command, words: &[OsString]) -> Option<clap::Error> {
    let mut command = cli.find_subcommand(words.get(1)?).filter(|command| !command.has_subcommands())?.clone();
    command.build();
    let longs = |flag: &'_ clap::Arg| -> Vec<String> {
        flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).map(String::from).collect()
    };
    let mut words = words[2..].iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").peekable();
    while let Some(word) = words.next() {
        let typed = word.split('=').next().unwrap_or_default();
        let name = typed.trim_start_matches('-').replace('_', "-");
        if !typed.starts_with('-') || !name.starts_with(char::is_alphabetic) {
            continue;
        }
        let short = command.get_arguments().find(|flag| flag.get_short() == typed.chars().nth(1));
        let named = command.get_arguments().find(|flag| longs(flag).contains(&name));
        if let Some(flag) = named.or(short.filter(|_| name.len() == 1)) {
            let takes_value = typed == word && flag.get_num_args().is_some_and(|count| count.min_values() > 0);
            words.next_if(|_| takes_value);
            continue;
        }
        // As in `-c4096`, unless it looks like a name and a value follows.
        let is_name = name.chars().all(|letter| letter.is_alphabetic() || letter == '-');
        if short.is_some() && !(is_name && words.peek().is_some_and(|next| !next.starts_with('-'))) {
            continue;
        }
        let known =
            command.get_arguments().flat_map(longs).map(|long| (strsim::damerau_levenshtein(&name, &long), long));
        let (_, nearest) = known.filter(|(distance, _)| *distance <= 1 + name.len() / 6).min_by_key(|near| near.0)?;
        let is_abbreviation = nearest.len() <= 3 || (nearest.len() <= 5 && !typed.starts_with("--"));
        let dashes = if is_abbreviation { "-" } else { "--" };
        let message = format!("there is no flag {}: did you mean {dashes}{nearest}?\n", typed.escape_debug());
        return Some(clap::Error::raw(ErrorKind::UnknownArgument, message));
    }
    None
}

#[cfg(test)]
mod tests {
    use clap::{Arg, ArgAction, Command};

    fn normalise(line: &str) -> String {
        let serve = Command::new("serve")
            .arg(Arg::new("prompt").short('p'))
            .arg(Arg::new("parallel").long("n-parallel").alias("np"))
            .arg(Arg::new("unified").long("kv-unified").alias("kvu").action(ArgAction::SetTrue));
        let words = super::normalise(&Command::new("segno").subcommand(serve), line.split(' ').map(Into::into));
        words.iter().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn flags_without_a_command_mean_serve() {
        assert_eq!(normalise("segno -kvu -np 4"), "segno serve --kvu --np 4");
        assert_eq!(normalise("segno --n_parallel=4 -kvu"), "segno serve --n-parallel=4 --kvu");
        assert_eq!(normalise("segno --help"), "segno --help");
    }

    #[test]
    fn value_that_looks_like_a_flag_stays() {
        assert_eq!(normalise("segno serve -p -np -np 2"), "segno serve -p -np --np 2");
    }
}
