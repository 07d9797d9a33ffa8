//! Summaries of repeated measurements.

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

pub fn mean(samples: &[f64]) -> f64 {
    samples.iter().sum::<f64>() / samples.len() as f64
}

/// Of a sample, not of a population. One value has none.
pub fn variance(samples: &[f64]) -> f64 {
    let mean = mean(samples);
    samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (samples.len() - 1).max(1) as f64
}

/// The half-width of a 99% interval for the difference of two means, by Welch's method. Each needs two samples.
pub fn margin(a: &[f64], b: &[f64]) -> Option<f64> {
    /// Student's t at 0.995, for 1 to 12 degrees of freedom.
    const QUANTILES: [f64; 12] = [63.66, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.250, 3.169, 3.106, 3.055];
    if a.len() < 2 || b.len() < 2 {
        return None;
    }
    let squared_error = |samples: &[f64]| variance(samples) / samples.len() as f64;
    let total = squared_error(a) + squared_error(b);
    if total == 0.0 {
        return Some(0.0);
    }
    let part = |samples: &[f64]| squared_error(samples).powi(2) / (samples.len() - 1) as f64;
    // The small term keeps a whole number from being rounded down to the one before.
    let freedom = (total.powi(2) / (part(a) + part(b)) + 1e-9).floor().max(1.0);
    // Beyond the table, the normal quantile and a correction are within 1%.
    let quantile = QUANTILES.get(freedom as usize - 1).copied().unwrap_or(2.576 + 5.5 / freedom);
    Some(quantile * total.sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_is_welchs() {
        // Each mean has a squared error of 0.5, and together they have 8 degrees of freedom.
        let a = [1.0, 2.0, 3.0, 4.0, 5.0];
        assert!((margin(&a, &a.map(|sample| sample + 7.0)).unwrap() - 3.355).abs() < 1e-6);
        // Against a constant, the test is Student's with 4.
        assert!((margin(&a, &[9.0, 9.0]).unwrap() - 4.604 * 0.5_f64.sqrt()).abs() < 1e-6);
        assert_eq!(margin(&a, &[9.0]), None);
    }
}
