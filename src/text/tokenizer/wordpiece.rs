//! BERT's WordPiece. GGUF files mark a word's first piece with a space, where BERT marks the others with `##`.

use unicode_normalization::UnicodeNormalization;
use unicode_properties::{GeneralCategory, GeneralCategoryGroup, UnicodeGeneralCategory};

use super::SPACE;
use crate::Token;
use crate::error::Result;
use crate::gguf::Gguf;

/// A longer word is unknown.
const MOST_CHARACTERS: usize = 100;

pub struct WordPiece {
    lowercase: bool,
    strip_accents: bool,
    unknown: Option<Token>,
}

/// Each ideograph is a word, since these scripts write no spaces.
fn is_ideograph(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF
            | 0x2_0000..=0x2_A6DF | 0x2_A700..=0x2_B81F | 0x2_B920..=0x2_CEAF | 0x2_F800..=0x2_FA1F
    )
}

fn stands_alone(character: char) -> bool {
    character.is_ascii_punctuation()
        || !character.is_ascii()
            && (is_ideograph(character) || character.general_category_group() == GeneralCategoryGroup::Punctuation)
}

fn is_dropped(character: char) -> bool {
    use GeneralCategory::{Control, Format, PrivateUse};
    match character {
        '\t' | '\n' | '\r' | ' '..='~' => false,
        char::REPLACEMENT_CHARACTER => true,
        _ => matches!(character.general_category(), Control | Format | PrivateUse),
    }
}

impl WordPiece {
    pub fn read(gguf: &Gguf, unknown: Option<Token>) -> Result<Self> {
        let lowercase = gguf.opt("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
        let strip_accents = gguf.opt("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercase);
        Ok(Self { lowercase, strip_accents, unknown })
    }

    pub fn encode(&self, text: &str, id: impl Fn(&str) -> Option<Token>, out: &mut Vec<Token>) {
        let mut word = String::from(SPACE);
        let mut take = |character: char| {
            let alone = stands_alone(character);
            if alone || character.is_whitespace() {
                self.end_word(&mut word, &id, out);
            }
            match character {
                _ if character.is_whitespace() => {}
                _ if self.lowercase => word.extend(character.to_lowercase()),
                _ => word.push(character),
            }
            if alone {
                self.end_word(&mut word, &id, out);
            }
        };
        let kept = text.chars().filter(|&character| !is_dropped(character));
        if self.strip_accents {
            let is_accent = |c: &char| !c.is_ascii() && c.general_category() == GeneralCategory::NonspacingMark;
            for character in kept.nfd().filter(|character| !is_accent(character)) {
                take(character);
            }
        } else {
            for character in kept {
                take(character);
            }
        }
        take(' ');
    }

    /// Takes the longest piece again and again. A word that cannot be finished so is unknown as a whole.
    fn end_word(&self, word: &mut String, id: impl Fn(&str) -> Option<Token>, out: &mut Vec<Token>) {
        if word == SPACE {
            return;
        }
        let before = out.len();
        let fits = word.chars().count() - 1 <= MOST_CHARACTERS;
        let mut rest = word.as_str();
        while fits && !rest.is_empty() {
            let mut ends = rest.char_indices().map(|(at, character)| at + character.len_utf8()).rev();
            let Some((token, end)) = ends.find_map(|end| Some((id(&rest[..end])?, end))) else { break };
            out.push(token);
            rest = &rest[end..];
        }
        if !rest.is_empty() {
            out.truncate(before);
            out.extend(self.unknown);
        }
        word.truncate(SPACE.len());
    }
}
