//! Draws kernels under a device's ceilings: operations a second against operations a byte, both on log scales.

use super::kernels::Timing;
use crate::backend::Ceilings;

const LEFT: f64 = 80.0;
const RIGHT: f64 = 680.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 470.0;

/// Whole decades that hold some values, between two places on the page.
struct Axis {
    decades: [i32; 2],
    places: [f64; 2],
}

impl Axis {
    fn new(values: impl Iterator<Item = f64> + Clone, places: [f64; 2]) -> Self {
        let low = values.clone().fold(f64::MAX, f64::min);
        let high = values.fold(f64::MIN, f64::max);
        Self { decades: [low.log10().floor() as i32, high.log10().floor() as i32 + 1], places }
    }

    fn place(&self, value: f64) -> f64 {
        let [low, high] = self.decades.map(f64::from);
        let [from, to] = self.places;
        from + (to - from) * (value.log10() - low) / (high - low)
    }

    fn ticks(&self) -> impl Iterator<Item = (i32, f64)> {
        (self.decades[0]..=self.decades[1]).map(|decade| (decade, self.place(10_f64.powi(decade))))
    }
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escape(words))
}

fn escape(words: &str) -> String {
    words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub fn svg(device: &str, ceilings: Ceilings, timings: &[Timing]) -> String {
    let Ceilings { bytes_per_second: bandwidth, operations_per_second: peak, .. } = ceilings;
    let point = |timing: &Timing| (timing.work.operations / timing.work.bytes, timing.work.operations / timing.seconds);
    let points = timings.iter().map(point).chain([(peak / bandwidth, peak)]);
    let x = Axis::new(points.clone().map(|point| point.0), [LEFT, RIGHT]);
    let start = 10_f64.powi(x.decades[0]);
    let y = Axis::new(points.map(|point| point.1).chain([start * bandwidth]), [BOTTOM, TOP]);

    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 520" font-family="sans-serif" font-size="12">"#
            .to_owned(),
        r#"<rect width="820" height="520" fill="white"/>"#.to_owned(),
        text(LEFT, 20.0, "start", &format!("{device}: {:.4} GB/s, {:.4} Top/s", bandwidth / 1e9, peak / 1e12)),
        text(10.0, TOP - 12.0, "start", "operations a second"),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 38.0, "middle", "operations a byte"),
    ];
    for (decade, at) in x.ticks() {
        parts.push(format!(r#"<path d="M{at:.1} {TOP}V{BOTTOM}" stroke="gainsboro"/>"#));
        parts.push(text(at, BOTTOM + 18.0, "middle", &format!("1e{decade}")));
    }
    for (decade, at) in y.ticks() {
        parts.push(format!(r#"<path d="M{LEFT} {at:.1}H{RIGHT}" stroke="gainsboro"/>"#));
        parts.push(text(LEFT - 8.0, at + 4.0, "end", &format!("1e{decade}")));
    }
    let foot = y.place(start * bandwidth);
    let ridge = x.place(peak / bandwidth);
    let roof = y.place(peak);
    parts.push(format!(
        r#"<path d="M{LEFT} {foot:.1}L{ridge:.1} {roof:.1}H{RIGHT}" fill="none" stroke="black" stroke-width="2"/>"#
    ));

    let mut kinds: Vec<&str> = Vec::new();
    for timing in timings {
        let kind = timing.name.split(' ').next().unwrap_or_default();
        let index = kinds.iter().position(|&known| known == kind).unwrap_or(kinds.len());
        let dot = |x: f64, y: f64| {
            let hue = (210 + 137 * index) % 360;
            let name = escape(&timing.name);
            format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="hsl({hue},70%,42%)"><title>{name}</title></circle>"#)
        };
        if index == kinds.len() {
            kinds.push(kind);
            let line = TOP + 20.0 * index as f64;
            parts.extend([dot(RIGHT + 24.0, line), text(RIGHT + 34.0, line + 4.0, "start", kind)]);
        }
        parts.push(dot(x.place(point(timing).0), y.place(point(timing).1)));
    }
    parts.join("\n") + "\n</svg>\n"
}
