//! Drafts from the context itself.

use super::odds::Guess;
use crate::Token;

/// The context must end with this many tokens that it has had before; shorter repeats are mostly chance.
const LEAST_MATCH: usize = 3;
/// A repeat of this length is as sure as one can be, which also bounds the search.
const SURE_MATCH: usize = 32;

/// What followed the longest, and then the latest, earlier occurrence of the end of `tokens`. A guess's
/// evidence is the length that the repeat has by then.
pub fn repeat(tokens: &[Token], most: usize) -> Vec<Guess> {
    if most == 0 {
        return Vec::new();
    }
    let mut length = LEAST_MATCH - 1;
    let mut next = None;
    for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == tokens[tokens.len() - 1]) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(SURE_MATCH);
        let matched = pairs.take_while(|(a, b)| a == b).count();
        if matched > length {
            length = matched;
            next = Some(end);
        }
        if length == SURE_MATCH {
            break;
        }
    }
    let following = next.map_or(&[][..], |next| &tokens[next..]);
    let tokens = following.iter().cycle().take(most).take_while(|token| !token.is_media());
    (length..).zip(tokens).map(|(length, &token)| Guess { token, evidence: length as f32 }).collect()
}

#[cfg(test)]
mod tests {
    use crate::Token;

    fn repeat(text: &str, most: usize) -> String {
        let tokens: Vec<_> = text.bytes().map(|byte| Token(byte.into())).collect();
        super::repeat(&tokens, most).iter().map(|guess| char::from(guess.token.0 as u8)).collect()
    }

    #[test]
    fn longest_repeat_gives_the_draft() {
        assert_eq!(repeat("the cat sat; a cat ran; the cat ", 3), "sat");
        assert_eq!(repeat("one cat sat; two cat ran; my cat ", 3), "ran");
        assert_eq!(repeat("abc1 xbc2 ybc", 9), "");
        assert_eq!(repeat(&"ab".repeat(30), 5), "ababa");
    }
}
