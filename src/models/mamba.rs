//! Mamba and Mamba-2: nothing but recurrent blocks.

use super::blocks::net::{Join, Net};
use super::blocks::recurrent;
use crate::error::Result;
use crate::program::View;

pub fn mamba(net: &mut Net) -> Result<()> {
    build(net, recurrent::mamba)
}

pub fn mamba2(net: &mut Net) -> Result<()> {
    build(net, recurrent::mamba2)
}

fn build(net: &mut Net, block: fn(&mut Net, View, Join) -> Result<View>) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.stack(x, |net, _, x| block(net, x, Join::to(x)))?;
    net.head(x, 1.0)
}
