//! Hyper-connections: several residual streams, from which each block reads one input and to which it adds its result.

use super::net::Net;
use crate::error::{Result, ensure};
use crate::program::*;

const MAX_ROUNDS: usize = 256;

/// The embedding, once in every stream.
pub fn embed(net: &mut Net) -> Result<View> {
    ensure!(!net.takes_images, "{} takes no images here: give --no-mmproj", net.architecture);
    let count = net.size("hyper_connection.count")?;
    ensure!(
        (2..=MAX_STREAMS).contains(&count),
        "the model has {count} residual streams: the limits are 2 to {MAX_STREAMS}"
    );
    let x = net.embed("token_embd", net.width, 1.0)?;
    let columns = (0..count * net.width).map(|column| (column % net.width) as f32).collect();
    Ok(net.ops.elementwise(Elementwise::Pick { left: x, right: x, columns }))
}

fn count(net: &Net, streams: View) -> usize {
    streams.width / net.width
}

fn push(net: &mut Net, op: Streams) -> View {
    net.ops.push(OpKind::Streams(op))
}

pub fn mean(net: &mut Net, x: View) -> View {
    let count = count(net, x);
    push(net, Streams::Read { x, gates: None, count, floor: 0.0, scale: (count as f32).recip() })
}

/// The norm of each stream by itself.
pub fn norm(net: &mut Net, name: &str, x: View) -> Result<View> {
    let rms = net.rms(name, x.width)?;
    Ok(net.ops.push(OpKind::Norm(Norm { group: net.width, ..Norm::new(x, rms) })))
}

/// Qwen's: a gate for each value that is read, and one for each stream that is written.
pub fn gated(net: &mut Net, name: &str, x: View, block: impl FnOnce(&mut Net, View) -> Result<View>) -> Result<View> {
    let (input, gates) = read_gated(net, name, x, count(net, x))?;
    let y = block(net, input)?;
    Ok(push(net, Streams::Write { x, y, gates, mixing: None }))
}

/// A block's input, which needs no further norm, and so many gates for its result.
pub fn read_gated(net: &mut Net, name: &str, x: View, written: usize) -> Result<(View, View)> {
    let count = count(net, x);
    let scale = (count as f32).recip();
    let rank = net.size("hyper_connection.low_rank")?;
    let x = norm(net, &format!("{name}_norm"), x)?;
    let shapes = match written {
        0 => vec![("down", rank)],
        _ if net.has(&format!("{name}_down_inject")) => vec![("down_inject", rank + written)],
        _ => vec![("down", rank), ("inject", written)],
    };
    let part = |&(suffix, rows): &(&str, usize)| net.linear(&format!("{name}_{suffix}"), x.width, Some(rows));
    let parts = shapes.iter().map(part).collect::<Result<_>>()?;
    let [low, written] =
        net.matmul(Matmul { x, norm: None, parts, glu: None, scale, residual: None }).split([rank, written]);
    let low = net.activate(low, Activation::Silu);
    let gates = Some(net.project(low, None, vec![net.linear(&format!("{name}_up"), rank, Some(x.width))?]));
    Ok((push(net, Streams::Read { x, gates, count, floor: 0.0, scale }), written))
}

/// DeepSeek's: a gate for each stream that is read and written, and the streams mixed by a doubly stochastic matrix.
pub fn balanced(
    net: &mut Net,
    name: &str,
    x: View,
    block: impl FnOnce(&mut Net, View) -> Result<View>,
) -> Result<View> {
    let count = count(net, x);
    let rounds = net.size("hyper_connection.sinkhorn_iterations")?;
    ensure!(rounds <= MAX_ROUNDS, "the model has {rounds} Sinkhorn iterations: the limit is {MAX_ROUNDS}");
    let [read, gates, logits] = coefficients(net, name, x, [count, count, count * count])?;
    let eps = net.req("hyper_connection.epsilon")?;
    let mixing = Some(push(net, Streams::Balance { logits, count, rounds, eps }));
    let input = push(net, Streams::Read { x, gates: Some(read), count, floor: eps, scale: 1.0 });
    let y = block(net, input)?;
    Ok(push(net, Streams::Write { x, y, gates, mixing }))
}

/// The reading half of [`balanced`].
pub fn read_balanced(net: &mut Net, name: &str, x: View) -> Result<View> {
    let count = count(net, x);
    let [gates] = coefficients(net, name, x, [count])?;
    let floor = net.req("hyper_connection.epsilon")?;
    Ok(push(net, Streams::Read { x, gates: Some(gates), count, floor, scale: 1.0 }))
}

/// Runs of these widths, projected from all the streams. Each has its own scale.
fn coefficients<const N: usize>(net: &mut Net, name: &str, x: View, widths: [usize; N]) -> Result<[View; N]> {
    let rows = widths.iter().sum();
    let scales = net.vector(&format!("{name}_scale.weight"), N)?;
    let part = Linear {
        weight: net.weight(&format!("{name}_fn"), x.width, Some(rows), 1)?,
        scales: Some(scales.iter().zip(widths).flat_map(|(&scale, width)| vec![scale; width]).collect()),
        bias: Some(net.vector(&format!("{name}_base.weight"), rows)?),
    };
    Ok(net.project(x, Some(net.plain_rms(x.width)), vec![part]).split(widths))
}
