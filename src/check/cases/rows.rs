//! Cases of lookups, norms and elementwise ops.

use super::*;
use crate::check::random::TOKENS;

pub fn embed(dtype: DType) -> Case {
    // Backends may merge a block's scales into one f16 when they repack it.
    Case::new(format!("embed {dtype}"), HALF, &ROWS[2..], move |r| {
        OpKind::Embed(Embed::new(r.linear(dtype, 1, TOKENS, awkward(dtype), false).weight, 1.5))
    })
}

pub fn lookups() -> Vec<Case> {
    let by_position = |(axis, rows): (usize, usize)| {
        Case::new(format!("embed by position on axis {axis}"), HALF, ROWS, move |r| {
            let table = r.linear(DType::F16, 1, rows, 70, false).weight;
            OpKind::Embed(Embed { index: Lookup::Position(axis), ..Embed::new(table, 1.0) })
        })
    };
    let media = Case::new("embed with media", HALF, ROWS, |r| {
        let media = Some(r.ops.input("media", 96));
        OpKind::Embed(Embed { media, ..Embed::new(r.linear(DType::Q8_0, 1, TOKENS, 96, false).weight, 3.0) })
    });
    vec![by_position((0, 64)), by_position((1, 2)), media]
}

pub fn norms() -> Vec<Case> {
    let kinds =
        [(5376, 1, None), (101, 1, None), (32, 6, None), (256, 2, Some(Gating::Before)), (64, 5, Some(Gating::After))];
    let case = |(group, count, gating): (usize, usize, Option<Gating>)| {
        Case::new(format!("norm {count}x{group}"), EXACT, ROWS, move |r| {
            let width = group * count;
            let (gate, residual) =
                (gating.map(|when| (when, r.inset(width))), gating.is_none().then(|| r.inset(width)));
            OpKind::Norm(Norm { group, gate, residual, scale: 0.8, ..Norm::new(r.inset(width), r.rms(width)) })
        })
    };
    let layer_norm = |(group, count, is_biased): (usize, usize, bool)| {
        Case::new(format!("norm {count}x{group}, centred"), EXACT, ROWS, move |r| {
            let width = group * count;
            // A mean far above the spread, which a variance taken as a difference of squares would lose.
            let x = r.table(width, |rng, _| 40.0 + rng.f32());
            let bias = is_biased.then(|| r.vector(width, -1.0, 1.0));
            let residual = is_biased.then(|| r.inset(width));
            OpKind::Norm(Norm { group, centred: true, bias, residual, ..Norm::new(x, r.rms(width)) })
        })
    };
    let layer_norms = [(384, 1, true), (1153, 1, false), (40, 3, true)].map(layer_norm);
    kinds.map(case).into_iter().chain(layer_norms).collect()
}

pub fn elementwise() -> Vec<Case> {
    let wide = |r: &mut Random| r.table(75, |rng, _| 400.0 * (rng.f32() - 0.5).powi(3) * 4.0);
    let case = |name: &str, build: Box<dyn Fn(&mut Random) -> Elementwise + Send + Sync>| {
        Case::new(format!("elementwise {name}"), EXACT, ROWS, move |r| OpKind::Elementwise(build(r)))
    };
    let glu = |name, glu| case(name, Box::new(move |r| Elementwise::Glu { glu, gate: wide(r), up: r.inset(75) }));
    let activate = |activation| {
        let build = move |r: &mut Random| {
            let x = r.table(75, |rng, column| (rng.f32() - 0.5) * if column == 0 { 60.0 } else { 8.0 });
            Elementwise::Activate { x, activation }
        };
        case(&format!("{activation:?}"), Box::new(build))
    };
    let multiply = |factors: usize| {
        let build = move |r: &mut Random| Elementwise::Multiply { x: r.inset(75), factors: r.inset(factors) };
        case(&format!("multiply by {factors}"), Box::new(build))
    };
    let pick = |r: &mut Random| {
        let columns = (0..301).map(|_| f32::from(r.rng.i8(-1..84))).collect();
        Elementwise::Pick { left: r.inset(75), right: r.inset(9), columns }
    };
    vec![
        activate(Activation::Silu),
        activate(Activation::Gelu),
        activate(Activation::GeluErf),
        activate(Activation::ReluSquared),
        activate(Activation::Tanh),
        activate(Activation::Sigmoid),
        activate(Activation::Softplus),
        case("clamp", Box::new(|r| Elementwise::Clamp { x: r.inset(75), low: -0.5, high: 1.25 })),
        case("pick", Box::new(pick)),
        glu("limited", LIMITED),
        multiply(1),
        multiply(3),
        multiply(75),
        case("add", Box::new(|r| Elementwise::Add { left: r.inset(75), right: r.input(75) })),
        glu("silu", Glu::Silu),
        glu("gelu", Glu::Gelu),
        glu("clamped", CLAMPED),
        case("gated add", Box::new(|r| Elementwise::GatedAdd { base: r.inset(75), x: r.input(75), gate: r.inset(1) })),
        case(
            "concat of an input",
            Box::new(|r| Elementwise::Concat { left: r.inset(9), right: r.ops.input("rows", 131) }),
        ),
        case("soft cap", Box::new(move |r| Elementwise::SoftCap { x: wide(r), cap: 2.0 })),
    ]
}
