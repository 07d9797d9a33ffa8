//! Passes an engine's events on in small batches. Waking the server takes a core from the model for a moment, which
//! at hundreds of tokens a second costs several percent.

use std::time::{Duration, Instant};

use super::Settings;
use crate::engine::Event;

/// A stream's tokens are held back for less than this, unless a step takes much longer than the one before.
const STREAM_PERIOD: Duration = Duration::from_millis(25);
const PLAIN_PERIOD: Duration = Duration::from_secs(1);

pub struct Pacer {
    is_streamed: bool,
    shows_progress: bool,
    held: Vec<Event>,
    /// When events were last passed on, and when the last one came.
    times: Option<(Instant, Instant)>,
}

impl Pacer {
    pub fn new(settings: &Settings) -> Self {
        let is_streamed = settings.stream;
        Self { is_streamed, shows_progress: is_streamed && settings.return_progress, held: Vec::new(), times: None }
    }

    /// The events that are due, in order.
    pub fn push(&mut self, event: Event, now: Instant) -> impl Iterator<Item = Event> {
        let is_urgent = match &event {
            Event::Progress { .. } => self.shows_progress,
            Event::Token { timings, .. } => self.is_streamed && timings.generated == 1,
            Event::Done { .. } | Event::Failed(_) => true,
        };
        let period = if self.is_streamed { STREAM_PERIOD } else { PLAIN_PERIOD };
        // The next event is expected after the same gap as this one.
        let next_is_in_time =
            |&(passed, last): &(Instant, Instant)| !is_urgent && (now - passed) + (now - last) < period;
        let waiting = self.times.filter(next_is_in_time);
        self.times = Some((waiting.map_or(now, |(passed, _)| passed), now));
        self.held.push(event);
        self.held.drain(..if waiting.is_some() { 0 } else { self.held.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Token;
    use crate::engine::{Finish, Timings};
    use crate::sample::Sampled;

    /// How many events pass at the start, at each of nine tokens, and at the end.
    fn passed(stream: bool, gap_ms: u32) -> Vec<usize> {
        let mut pacer = Pacer::new(&Settings { stream, ..Settings::default() });
        let start = Instant::now();
        let event = |generated| {
            let index = 0;
            let text = String::new();
            let timings = Timings { generated, ..Timings::default() };
            match generated {
                0 => Event::Progress { index, timings },
                10 => Event::Done { index, finish: Finish::End, text, timings },
                _ => Event::Token { index, sampled: Sampled { token: Token(0), probs: None }, text, timings },
            }
        };
        (0..=10)
            .map(|at| pacer.push(event(at as usize), start + Duration::from_millis(1) * gap_ms * at).count())
            .collect()
    }

    #[test]
    fn only_fast_tokens_are_batched_and_none_is_lost() {
        assert_eq!(passed(true, 13), [1; 11]);
        assert_eq!(passed(true, 7), [1, 1, 0, 0, 3, 0, 0, 3, 0, 0, 3]);
        assert_eq!(passed(false, 7), [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 10]);
    }
}
