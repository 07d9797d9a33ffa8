//! Token bytes in, text out: whole characters only, and nothing that may turn out to be a stop string.

use std::time::{Duration, Instant};

/// Where code completion ends early.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LineLimits {
    /// The text ends before a line that is indented by less, the first and blank ones aside.
    pub indent: usize,
    /// The text ends with the first line end after this time.
    pub time: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct TextStream {
    limits: LineLimits,
    started: Option<Instant>,
    /// The indentation of a new line that is blank so far.
    indent: Option<usize>,
    is_cut: bool,
    stops: Vec<String>,
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that a stop string starts with.
    held: String,
    stopped: Option<usize>,
}

impl TextStream {
    /// Empty stop strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(), ..Self::default() }
    }

    pub fn with_limits(self, limits: LineLimits) -> Self {
        Self { limits, ..self }
    }

    /// Whether a [`LineLimits`] has ended the text.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Takes a token's bytes and returns the text that is now certain. After a stop string it returns nothing more.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.take(bytes, true)
    }

    /// As [`Self::push`], for text in which no stop string counts.
    pub fn pass(&mut self, bytes: &[u8]) -> String {
        self.take(bytes, false)
    }

    /// The bytes of a character that is not complete yet.
    pub fn partial(&self) -> &[u8] {
        &self.partial
    }

    fn take(&mut self, bytes: &[u8], may_stop: bool) -> String {
        if self.stopped.is_some() || self.is_cut {
            return String::new();
        }
        let kept = if self.limits == LineLimits::default() { bytes.len() } else { self.within_limits(bytes) };
        self.decode(&bytes[..kept]);
        if !may_stop {
            return std::mem::take(&mut self.held);
        }
        let matches = self.stops.iter().enumerate().filter_map(|(i, stop)| Some((self.held.find(stop)?, i)));
        if let Some((at, stop)) = matches.min() {
            self.stopped = Some(stop);
            self.partial.clear();
            self.held.truncate(at);
            return std::mem::take(&mut self.held);
        }
        let starts_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(starts_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    /// The stop string that ended the text, which is not part of it.
    pub fn stopped(&self) -> Option<&str> {
        self.stopped.map(|stop| self.stops[stop].as_str())
    }

    /// Returns what was held back, for when generation ends for another reason.
    pub fn finish(&mut self) -> String {
        if !std::mem::take(&mut self.partial).is_empty() {
            self.held.push(char::REPLACEMENT_CHARACTER);
        }
        std::mem::take(&mut self.held)
    }

    /// How many of the bytes belong to the text.
    fn within_limits(&mut self, bytes: &[u8]) -> usize {
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        let late = self.limits.time.is_some_and(|time| elapsed > time);
        for (at, byte) in bytes.iter().enumerate() {
            match (byte, self.indent) {
                (b'\n', _) if !late => self.indent = Some(0),
                (b' ' | b'\t', Some(indent)) => self.indent = Some(indent + 1),
                (b'\r', _) => {}
                (_, indent) if *byte == b'\n' || indent.is_some_and(|indent| indent < self.limits.indent) => {
                    self.is_cut = true;
                    return at + usize::from(*byte == b'\n');
                }
                _ => self.indent = None,
            }
        }
        bytes.len()
    }

    fn decode(&mut self, bytes: &[u8]) {
        let mut input = std::mem::take(&mut self.partial);
        input.extend(bytes);
        let mut chunks = input.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.partial = chunk.invalid().into();
                }
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each token lets out, then the flush; and the stop string.
    fn run(stops: &[&str], tokens: &[&[u8]]) -> (Vec<String>, Option<String>) {
        let mut stream = TextStream::new(&stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>());
        let mut out: Vec<String> = tokens.iter().map(|token| stream.push(token)).collect();
        out.push(stream.finish());
        (out, stream.stopped().map(String::from))
    }

    #[test]
    fn a_character_is_never_split() {
        assert_eq!(run(&[], &[b"a\xE2\x82", b"\xAC"]).0, ["a", "€", ""]);
        assert_eq!(run(&[], &[b"\xE2\x82", b"x", b"\xF0\x9F"]).0, ["", "\u{FFFD}x", "", "\u{FFFD}"]);
    }

    #[test]
    fn a_stop_string_is_held_back_and_dropped() {
        let (out, stop) = run(&["", "END"], &[b"xE", b"ND!", b"more"]);
        assert_eq!(out, ["x", "", "", ""]);
        assert_eq!(stop.as_deref(), Some("END"));
        assert_eq!(run(&["aab"], &[b"a", b"a", b"a", b"b"]).0, ["", "", "a", "", ""]);
        assert_eq!(run(&["c", "b"], &[b"abc"]).1.as_deref(), Some("b"));
    }

    #[test]
    fn held_text_is_flushed_if_the_stop_never_completes() {
        assert_eq!(run(&["END"], &[b"xE", b"Nd", b"EN"]), (["x", "ENd", "", "EN"].map(String::from).into(), None));
    }

    #[test]
    fn text_ends_at_a_shallow_line_or_a_late_line_end() {
        let cut = |limits, pieces: &[&str]| {
            let mut stream = TextStream::default().with_limits(limits);
            stream.started = Instant::now().checked_sub(Duration::from_secs(1));
            (pieces.iter().map(|piece| stream.push(piece.as_bytes())).collect::<String>(), stream.is_cut())
        };
        let indented = LineLimits { indent: 2, time: None };
        assert_eq!(cut(indented, &["a\n ", " b\r\n\r\n\t\tc", "\n d", "e"]), ("a\n  b\r\n\r\n\t\tc\n ".into(), true));
        let timed = |seconds| LineLimits { indent: 0, time: Some(Duration::from_secs(seconds)) };
        assert_eq!(cut(timed(0), &["a", "b\nc", "d"]), ("ab\n".into(), true));
        assert_eq!(cut(timed(3600), &["a", "b\nc"]), ("ab\nc".into(), false));
    }

    #[test]
    fn any_split_gives_the_text_of_a_whole_decode() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let bytes: Vec<u8> = (0..20).filter_map(|_| random.choice(*b"aab\xE2\x82\xAC\xF0\x9F\xFF")).collect();
            let whole = String::from_utf8_lossy(&bytes);
            let tokens: Vec<&[u8]> = bytes.chunks(random.usize(1..5)).collect();
            assert_eq!(run(&["aba"], &tokens).0.concat(), whole.split("aba").next().unwrap());
        }
    }
}
