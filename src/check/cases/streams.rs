//! Cases of the ops on several residual streams, and of n-gram embeddings.

use super::*;

pub fn streams() -> Vec<Case> {
    let case = |name: String, build: Box<dyn Fn(&mut Random) -> Streams + Send + Sync>| {
        Case::new(format!("streams {name}"), EXACT, &ROWS[1..4], move |r| OpKind::Streams(build(r)))
    };
    let mut cases = Vec::new();
    for (count, width) in [(4, 300), (3, 37)] {
        for gates in [0, count, count * width] {
            let read = move |r: &mut Random| Streams::Read {
                x: r.inset(count * width),
                gates: (gates > 0).then(|| r.inset(gates)),
                count,
                floor: 0.1,
                scale: 0.7,
            };
            cases.push(case(format!("read {count}x{width}, {gates} gates"), Box::new(read)));
        }
        let write = move |r: &mut Random| Streams::Write {
            x: r.inset(count * width),
            y: r.inset(width),
            gates: r.inset(count),
            mixing: (count == 3).then(|| r.inset(count * count)),
        };
        let balance = move |r: &mut Random| Streams::Balance {
            logits: r.inset(count * count),
            count,
            rounds: if count == 4 { 20 } else { 2 },
            eps: 0.01,
        };
        let offer = move |r: &mut Random| Streams::Offer {
            keys: r.inset(count * width),
            queries: r.inset(count * width),
            value: r.inset(width),
        };
        cases.push(case(format!("write {count}x{width}"), Box::new(write)));
        cases.push(case(format!("balance {count}"), Box::new(balance)));
        cases.push(case(format!("offer {count}x{width}"), Box::new(offer)));
    }
    cases
}

pub fn ngrams() -> Vec<Case> {
    let hashes = |(order, heads): (usize, usize)| {
        Case::new(format!("ngrams {heads} of {order}"), 1e-6, RAGGED, move |r| {
            let boundary = 248_044;
            let token =
                |rng: &mut fastrand::Rng, _| (if rng.u8(..6) == 0 { boundary } else { rng.u32(..boundary) }) as f32;
            let tokens = r.table(1, token);
            let mut draw =
                |count: usize, most: u64| Integers::new(&(0..count).map(|_| r.rng.u64(1..most)).collect::<Vec<_>>());
            let multipliers = draw(order, i64::MAX as u64 / u64::from(boundary));
            let [sizes, offsets] = [(); 2].map(|()| draw(heads, 1 << 30));
            r.ops.state(7);
            OpKind::Ngrams(Ngrams { tokens, multipliers, sizes, offsets, boundary, state: r.ops.state(order - 1) })
        })
    };
    let listed = Case::new("embed 5 listed rows", HALF, ROWS, |r| {
        let index = Lookup::Listed(r.indices(10, 5000));
        OpKind::Embed(Embed { index, ..Embed::new(r.linear(DType::Q8_0, 1, 211, 160, false).weight, 1.5) })
    });
    [(2, 3), (3, 16), (MAX_NGRAM, 63)].map(hashes).into_iter().chain([listed]).collect()
}
