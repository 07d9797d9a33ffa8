//! How a line of the log looks.

use std::fmt::{self, Write};
use std::time::Instant;

use chrono::SecondsFormat;
use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone, Copy)]
pub struct Format {
    pub is_json: bool,
    pub has_time: bool,
    pub has_level: bool,
    pub start: Instant,
}

impl Default for Format {
    fn default() -> Self {
        Self { is_json: false, has_time: false, has_level: true, start: Instant::now() }
    }
}

impl Format {
    /// A message may quote a client, so what would start another line or drive a terminal is escaped.
    pub fn line(&self, level: Level, message: &str) -> String {
        let time = self.has_time.then(|| chrono::Local::now().to_rfc3339_opts(SecondsFormat::Millis, false));
        if self.is_json {
            // These are llama-server's fields. Its time is in microseconds since the start.
            let mut object = json!({
                "type": "log",
                "time": self.start.elapsed().as_micros() as u64,
                "level": level.as_str().to_lowercase(),
                "msg": message,
            });
            if let Some(time) = time {
                object["timestamp"] = time.into();
            }
            return format!("{object}\n");
        }
        let mut line = time.map(|time| time + " ").unwrap_or_default();
        if self.has_level {
            line += &format!("{level:>5} ");
        }
        for character in message.chars() {
            if character.is_control() {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        line + "\n"
    }
}

impl<S, N> FormatEvent<S, N> for Format
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut message = String::new();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let fields = extensions.get::<FormattedFields<N>>().map_or("", |fields| fields.as_str());
            write!(message, "{}{{{fields}}}: ", span.name())?;
        }
        context.format_fields(Writer::new(&mut message), event)?;
        out.write_str(&self.line(*event.metadata().level(), &message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_its_line() {
        let line = Format::default().line(Level::WARN, "a\n INFO b\x1b[2J é");
        assert_eq!(line, " WARN a\\n INFO b\\u{1b}[2J é\n");
    }
}
