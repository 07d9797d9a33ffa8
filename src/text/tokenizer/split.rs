//! Pre-tokenizers: the rules, named by `tokenizer.ggml.pre`, that cut text into words before pairs are merged.
//!
//! The published patterns end in `\s+(?!\S)|\s+`. That look-ahead needs a backtracking engine, which is slow and
//! overflows on long runs, so here it is a step of its own and the rest is a finite automaton.

use regex_automata::{Input, meta::Regex};

use crate::error::{Context, Result};

/// How tokenizer.json spells the blank-run alternatives.
const BLANKS: &str = r"|\s+(?!\S)|\s+";

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const DEEPSEEK3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const SEED: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}",
    r"| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const MINICPM5: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const KIMI: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
/// Cuts a number that ends a word into threes from the right. It looks ahead too, so it is a step of its own.
const THOUSANDS: &str = r"\d{1,3}(?=(?:\d{3})*\b)";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const DEEPSEEK_CJK: &str = r"[\x{4E00}-\x{9FA5}\x{0800}-\x{4E00}\x{AC00}-\x{D7FF}]+";
/// The cased letters, less those of a few phonetic and Georgian ranges.
const DEEPSEEK_LETTERS: &str =
    r"\s?[\p{Lu}\p{Ll}\p{Lt}--[\x{0560}-\x{0588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{1D400}-\x{1DFFF}]]+";

/// One family of `tokenizer.ggml.pre` values.
pub struct Rule {
    names: &'static [&'static str],
    /// Each pattern cuts the words that the one before it left. Text between matches is a word too.
    patterns: &'static [&'static str],
    /// A word that is in the vocabulary is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// The default of `tokenizer.ggml.add_bos_token`.
    pub add_bos: bool,
}

const fn rule(names: &'static [&'static str], patterns: &'static [&'static str]) -> Rule {
    Rule { names, patterns, whole_words: false, add_bos: false }
}

const RULES: &[Rule] = &[
    Rule {
        whole_words: true,
        add_bos: true,
        ..rule(&["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"], &[LLAMA3])
    },
    rule(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    Rule { whole_words: true, ..rule(&["glm4", "glm5"], &[LLAMA3]) },
    rule(&["qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2"], &[QWEN2]),
    rule(&["qwen35"], &[QWEN35]),
    rule(&["gpt-4o", "llama4", "kanana2", "minimax-m2"], &[GPT4O]),
    Rule { whole_words: true, add_bos: true, ..rule(&["tekken", "pixtral"], &[TEKKEN]) },
    rule(&["deepseek-v3", "hunyuan-dense", "joyai-llm"], &[THREE_DIGITS, "[一-龥\u{3040}-ゟ゠-ヿ]+", DEEPSEEK3]),
    rule(
        &["deepseek-llm"],
        &[r"[\r\n]", DEEPSEEK_LETTERS, "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+", r"\s+$", DEEPSEEK_CJK, r"\p{N}+"],
    ),
    rule(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    rule(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[DIGIT, GPT2],
    ),
    rule(
        &[
            "gpt-2",
            "phi-2",
            "modern-bert",
            "roberta-bpe",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "mpt",
            "olmo",
            "jais",
            "trillion",
            "granite-docling",
        ],
        &[GPT2],
    ),
    rule(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    rule(&["kimi-k2"], &[KIMI]),
    rule(&["laguna"], &[r"[^\n]+|[\n]+", QWEN2]),
    rule(&["tiny_aya", "cohere2moe"], &[THOUSANDS, GPT4O]),
    rule(&["seed-coder"], &[SEED]),
    Rule { whole_words: true, ..rule(&["minicpm5"], &[THREE_DIGITS, MINICPM5]) },
    rule(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    rule(&["viking"], &[BLOOM, DIGIT]),
    rule(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
];

impl Rule {
    pub fn named(name: &str) -> Result<&'static Rule> {
        RULES.iter().find(|rule| rule.names.contains(&name)).context(|| {
            format!(
                "the pre-tokenizer {name:?} is not supported: if it splits text as a known one does, \
                 name that one with --override-kv tokenizer.ggml.pre=str:NAME"
            )
        })
    }
}

/// The `tokenizer.ggml.pre` value that splits by these patterns, in which `None` stands for GPT-2's own.
pub fn rule_for_patterns(patterns: &[Option<&str>], whole_words: bool) -> Option<&'static str> {
    // Some files hold the line-end characters themselves, others their escapes.
    let spelled = |pattern: &Option<&str>| pattern.unwrap_or(GPT2).replace('\r', r"\r").replace('\n', r"\n");
    let patterns: Vec<String> = patterns.iter().map(spelled).collect();
    let same = RULES.iter().filter(|rule| rule.patterns == patterns.as_slice());
    same.min_by_key(|rule| rule.whole_words != whole_words).map(|rule| rule.names[0])
}

pub struct Splitter {
    passes: Vec<Pass>,
}

struct Pass {
    /// Pattern 0 matches a word and pattern 1, if there is one, a run of blanks.
    regex: Regex,
    /// Whether a word is a number, to be cut further as [`THOUSANDS`] says.
    finds_numbers: bool,
}

impl Splitter {
    pub fn new(rule: &Rule) -> Result<Self> {
        let compile = |pattern: &&str| {
            let finds_numbers = *pattern == THOUSANDS;
            let alternatives = match pattern.strip_suffix(BLANKS) {
                _ if finds_numbers => vec![r"\d+\b"],
                Some(words) => vec![words, r"\s+"],
                None => vec![*pattern],
            };
            Ok(Pass {
                regex: Regex::new_many(&alternatives).context(|| "cannot compile the pre-tokenizer")?,
                finds_numbers,
            })
        };
        Ok(Self { passes: rule.patterns.iter().map(compile).collect::<Result<_>>()? })
    }

    pub fn split<'a>(&self, text: &'a str, emit: &mut impl FnMut(&'a str)) {
        cut(&self.passes, text, emit);
    }
}

fn cut<'a>(passes: &[Pass], text: &'a str, emit: &mut impl FnMut(&'a str)) {
    if text.is_empty() {
        return;
    }
    let Some((pass, later)) = passes.split_first() else { return emit(text) };
    let mut at = 0;
    while let Some(found) = pass.regex.search(&Input::new(text).range(at..)) {
        let mut word = &text[found.range()];
        if found.pattern().as_usize() == 1 && found.end() < text.len() {
            // The last blank of a run belongs to the word that follows, unless it is the only one.
            let last = word.floor_char_boundary(word.len() - 1);
            word = if last > 0 { &word[..last] } else { word };
        }
        cut(later, &text[at..found.start()], emit);
        at = found.start() + word.len();
        if pass.finds_numbers {
            let mut digits = (word.chars().count() + 2) % 3 + 1;
            while let Some((end, _)) = word.char_indices().nth(digits) {
                cut(later, &word[..end], emit);
                word = &word[end..];
                digits = 3;
            }
        }
        cut(later, word, emit);
    }
    cut(later, &text[at..], emit);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(rule: &str, text: &str) -> String {
        let mut words = Vec::new();
        Splitter::new(Rule::named(rule).unwrap()).unwrap().split(text, &mut |word| words.push(word));
        words.join("¦")
    }

    /// The expected cuts are those of Python's `regex` module with the published patterns, look-ahead included.
    #[test]
    fn rules_cut_where_their_published_patterns_do() {
        let text = "I'LL pay  12345 for\n\n  camelCase/x?\n cafe\u{301} ÉCOLE 你好a  ";
        for (rule, expected) in [
            ("gpt-2", "I¦'¦LL¦ pay¦ ¦ 12345¦ for¦\n\n ¦ camelCase¦/¦x¦?¦\n¦ cafe¦\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("smollm", "I¦'¦LL¦ pay¦  ¦1¦2¦3¦4¦5¦ for¦\n\n ¦ camelCase¦/¦x¦?¦\n¦ cafe¦\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("llama-bpe", "I¦'LL¦ pay¦ ¦ ¦123¦45¦ for¦\n\n¦ ¦ camelCase¦/x¦?\n¦ cafe¦\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("qwen2", "I¦'LL¦ pay¦ ¦ ¦1¦2¦3¦4¦5¦ for¦\n\n¦ ¦ camelCase¦/x¦?\n¦ cafe¦\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("qwen35", "I¦'LL¦ pay¦ ¦ ¦1¦2¦3¦4¦5¦ for¦\n\n¦ ¦ camelCase¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("gpt-4o", "I'LL¦ pay¦ ¦ ¦123¦45¦ for¦\n\n¦ ¦ camel¦Case¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("tekken", "I¦'LL¦ pay¦ ¦ ¦1¦2¦3¦4¦5¦ for¦\n\n¦ ¦ camel¦Case¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("deepseek-v3", "I¦'LL¦ pay¦  ¦123¦45¦ for¦\n\n¦ ¦ camelCase¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ ¦你好¦a¦  "),
            ("kimi-k2", "I'LL¦ pay¦ ¦ ¦123¦45¦ for¦\n\n¦ ¦ camel¦Case¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ ¦你好¦a¦  "),
            ("laguna", "I¦'LL¦ pay¦ ¦ ¦1¦2¦3¦4¦5¦ for¦\n\n¦ ¦ camelCase¦/x¦?¦\n¦ cafe¦\u{301}¦ ÉCOLE¦ 你好a¦  "),
            ("tiny_aya", "I'LL¦ pay¦  ¦12¦345¦ for¦\n\n¦ ¦ camel¦Case¦/x¦?\n¦ cafe\u{301}¦ ÉCOLE¦ 你好a¦  "),
        ] {
            assert_eq!(words(rule, text), expected, "{rule}");
        }
    }

    #[test]
    fn every_rule_keeps_every_character() {
        let alphabet: Vec<char> = " \t\r\n\u{a0}'sAé1٣.$/你\u{301}\u{0}😀".chars().collect();
        let mut random = fastrand::Rng::with_seed(1);
        let text: String = (0..2000).filter_map(|_| random.choice(&alphabet)).collect();
        for rule in RULES {
            assert_eq!(words(rule.names[0], &text).replace('¦', ""), text, "{}", rule.names[0]);
        }
    }

    #[test]
    fn patterns_find_their_rule() {
        assert_eq!(rule_for_patterns(&[Some(LLAMA3)], true), Some("llama-bpe"));
        assert_eq!(rule_for_patterns(&[Some(LLAMA3)], false), Some("dbrx"));
        assert_eq!(rule_for_patterns(&[Some(DIGIT), None], false), Some("smollm"));
        assert_eq!(rule_for_patterns(&[Some(r"\w+")], false), None);
    }
}
