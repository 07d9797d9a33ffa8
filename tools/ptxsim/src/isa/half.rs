//! IEEE half precision, without branches or tables so that a warp's conversions vectorise.

#[inline(always)]
pub fn widen(half: u16) -> f32 {
    let shifted = u32::from(half & 0x7FFF) << 13;
    let exponent = shifted & (0x1F << 23);
    let normal = shifted + if exponent == 0x1F << 23 { 224 << 23 } else { 112 << 23 };
    let subnormal = (f32::from_bits(shifted + (113 << 23)) - f32::from_bits(113 << 23)).to_bits();
    f32::from_bits(if exponent == 0 { subnormal } else { normal } | (u32::from(half & 0x8000) << 16))
}

/// Rounds to the nearest, ties to even.
#[inline(always)]
pub fn narrow(value: f32) -> u16 {
    let magnitude = value.to_bits() & 0x7FFF_FFFF;
    // Adding a half leaves a unit in the last place of 2^-24, so the FPU does the rounding.
    let subnormal = (f32::from_bits(magnitude) + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal = (magnitude.wrapping_sub(112 << 23).wrapping_add(0xFFF + ((magnitude >> 13) & 1)) >> 13).min(0x7C00);
    let finite = if magnitude < 113 << 23 { subnormal } else { normal };
    (if value.is_nan() { 0x7FFF } else { finite | ((value.to_bits() >> 16) & 0x8000) }) as u16
}

#[inline(always)]
pub fn unpack(pair: u32) -> [f32; 2] {
    [widen(pair as u16), widen((pair >> 16) as u16)]
}

#[inline(always)]
pub fn pack(low: f32, high: f32) -> u32 {
    u32::from(narrow(low)) | (u32::from(narrow(high)) << 16)
}

/// Applies a function to the low halves and to the high halves.
#[inline(always)]
pub fn pairwise(a: u32, b: u32, c: u32, function: impl Fn(f32, f32, f32) -> f32) -> u32 {
    let a = unpack(a);
    let b = unpack(b);
    let c = unpack(c);
    pack(function(a[0], b[0], c[0]), function(a[1], b[1], c[1]))
}
