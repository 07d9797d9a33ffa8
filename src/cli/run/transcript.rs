//! A conversation and its file, whose format docs/chat.md gives. The page exports and imports the same.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cli::read_text;
use crate::error::{Context, Result, ensure};

const FORMAT: &str = "segno-conversation";
const VERSION: u64 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    User,
    Assistant,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The index of an earlier entry. Entries with the same parent start branches.
    pub parent: Option<usize>,
    pub role: Speaker,
    pub text: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// Data URLs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// Why a reply is not whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<String>,
    /// What only the page reads.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Entry {
    pub fn new(role: Speaker, text: String) -> Self {
        Self {
            parent: None,
            role,
            text,
            reasoning: String::new(),
            images: Vec::new(),
            ending: None,
            others: Map::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_empty() && self.images.is_empty()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Transcript {
    format: String,
    version: u64,
    #[serde(default)]
    pub system: String,
    /// The last entry of the branch that is in use.
    pub current: Option<usize>,
    pub messages: Vec<Entry>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Transcript {
    pub fn new(system: String) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            system,
            current: None,
            messages: Vec::new(),
            others: Map::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let foreign = || format!("{} is not a conversation that segno saved", path.display());
        let value: Value = serde_json::from_str(&read_text(path)?).context(foreign)?;
        ensure!(value["format"] == FORMAT, "{}", foreign());
        let version = value["version"].as_u64().context(foreign)?;
        ensure!(version <= VERSION, "{} is of version {version}, which needs a newer segno", path.display());
        let transcript: Self = serde_json::from_value(value).context(|| format!("{} is damaged", path.display()))?;
        let parents = transcript.messages.iter().map(|entry| entry.parent).chain([transcript.current]);
        let is_tree = parents.enumerate().all(|(index, parent)| parent.is_none_or(|parent| parent < index));
        ensure!(is_tree, "{} is damaged: it refers to a message that it lacks", path.display());
        Ok(transcript)
    }

    /// The file is replaced whole or not at all, and only its owner can read it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            std::io::Result::Ok(())
        };
        write().context(|| format!("cannot write {}", path.display()))
    }

    /// The entries of the branch that is in use, from the first.
    pub fn branch(&self) -> Vec<&Entry> {
        let indices = std::iter::successors(self.current, |&index| self.messages[index].parent);
        let mut entries: Vec<_> = indices.map(|index| &self.messages[index]).collect();
        entries.reverse();
        entries
    }

    pub fn push(&mut self, entry: Entry) {
        self.messages.push(Entry { parent: self.current, ..entry });
        self.current = Some(self.messages.len() - 1);
    }

    /// Takes back a [`Self::push`].
    pub fn pop(&mut self) {
        self.current = self.messages.pop().and_then(|entry| entry.parent);
    }

    /// The index of the user's last message in the branch.
    pub fn last_question(&self) -> Option<usize> {
        std::iter::successors(self.current, |&index| self.messages[index].parent)
            .find(|&index| self.messages[index].role == Speaker::User)
    }
}
