//! Mamba and Mamba-2: nothing but recurrent blocks.

use super::blocks::net::{Join, Net};
use super::blocks::recurrent;
use crate::error::Result;
use crate::program::View;

pub fn mamba(net: &mut Net, _: usize, x: View) -> Result<View> {
    recurrent::mamba(net, x, Join::to(x))
}

pub fn mamba2(net: &mut Net, _: usize, x: View) -> Result<View> {
    recurrent::mamba2(net, x, Join::to(x))
}
