//! Hashing each row's last tokens.

use super::{Activations, Pools};
use crate::program::{DIGIT, Ngrams, Span};

pub fn run(op: &Ngrams, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let mut out = Vec::new();
    pools.with_state(span, op.state, |history| {
        for row in span.rows.clone() {
            let token = all.row(op.tokens, row)[0] as u32;
            let earlier = history.iter().map(|&kept| (kept as u32).checked_sub(1).unwrap_or(op.boundary));
            let tokens: Vec<u64> = [token].into_iter().chain(earlier).map(u64::from).collect();
            for head in 0..op.heads() {
                let terms =
                    (0..2 + head / op.heads_per_order()).map(|age| tokens[age].wrapping_mul(op.multipliers.get(age)));
                let index =
                    (op.offsets.get(head) + terms.fold(0, |hash, term| hash ^ term) % op.sizes.get(head)) as u32;
                out.push(vec![(index / DIGIT) as f32, (index % DIGIT) as f32]);
            }
            history.rotate_right(1);
            history[0] = (token + 1) as f32;
            if token == op.boundary {
                history.fill(0.0);
            }
        }
    });
    out
}
