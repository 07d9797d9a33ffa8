//! Resizing with the same result as Pillow 13's: a filter that widens when the image shrinks, along the rows and down
//! the columns, each rounded to 8 bits.

const FRACTION_BITS: u32 = 22;

#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

impl Filter {
    /// The distance from which its weight is zero.
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        match self {
            _ if distance >= self.support() => 0.0,
            Self::Bilinear => 1.0 - distance,
            // Keys' cubic, with a = -1/2.
            Self::Bicubic if distance < 1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
            Self::Bicubic => -0.5 * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        }
    }
}

/// For each output position, its first input and the fixed-point weights from there on.
fn taps(filter: Filter, from: usize, to: usize) -> Vec<(usize, Vec<i32>)> {
    let step = from as f64 / to as f64;
    let stretch = step.max(1.0);
    let reach = filter.support() * stretch;
    let one = |position: usize| {
        let centre = (position as f64 + 0.5) * step;
        let inputs = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
        let weight = |input: usize| filter.weight(((input as f64 - centre + 0.5) / stretch).abs());
        let total: f64 = inputs.clone().map(weight).sum();
        (
            inputs.start,
            inputs.map(|input| (weight(input) / total * f64::from(1 << FRACTION_BITS)).round() as i32).collect(),
        )
    };
    (0..to).map(one).collect()
}

/// Resizes the middle axis of `[any][from][inner]`.
fn along(filter: Filter, values: &[u8], from: usize, to: usize, inner: usize) -> Vec<u8> {
    let taps = taps(filter, from, to);
    let mut out = Vec::new();
    let mut sums = vec![0; inner];
    for (line, (first, weights)) in values.chunks(from * inner).flat_map(|line| taps.iter().map(move |tap| (line, tap)))
    {
        sums.fill(1 << (FRACTION_BITS - 1));
        for (inputs, weight) in line[first * inner..].chunks(inner).zip(weights) {
            for (sum, &input) in sums.iter_mut().zip(inputs) {
                *sum += i32::from(input) * weight;
            }
        }
        out.extend(sums.iter().map(|sum: &i32| (sum >> FRACTION_BITS).clamp(0, 255) as u8));
    }
    out
}

/// Sizes are `[width, height]` of RGB pixels.
pub fn resize(filter: Filter, pixels: &[u8], from: [usize; 2], to: [usize; 2]) -> Vec<u8> {
    // An image that loses far more rows than columns is made shorter first.
    if from[1] > to[1] && from[1] + 2 * to[0] > to[1] + 2 * from[0] {
        return along(filter, &along(filter, pixels, from[1], to[1], 3 * from[0]), from[0], to[0], 3);
    }
    along(filter, &along(filter, pixels, from[0], to[0], 3), from[1], to[1], 3 * to[0])
}
