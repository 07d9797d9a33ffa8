//! What size an image is given, and how it is cut into patches.

use crate::error::{Result, ensure};
use crate::models::blocks::net::Net;

/// The most patches in an image.
const MAX_PATCHES: usize = 1 << 16;
const MAX_PATCH_SIDE: usize = 256;
/// transformers refuses a longer and thinner image for Qwen.
const MAX_ASPECT: usize = 200;

/// `--image-min-tokens` and `--image-max-tokens`.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenLimits {
    pub least: Option<usize>,
    pub most: Option<usize>,
}

impl TokenLimits {
    /// The least and the most. A usual one gives way to the other if that is stated.
    pub(super) fn or(self, least: usize, most: usize) -> Result<[usize; 2]> {
        let most = self.most.unwrap_or(most.max(self.least.unwrap_or(0)));
        let least = self.least.unwrap_or(least.min(most));
        ensure!(least <= most, "--image-min-tokens is {least}, and --image-max-tokens only {most}");
        Ok([least, most])
    }
}

/// How an image's size decides its tokens. The arrays are the least and the most of those.
#[derive(Debug, Clone, Copy)]
pub enum Sizing {
    /// It is stretched to so many tokens each way.
    Square(usize),
    /// Each side is rounded to whole tokens, and only an image outside the limits is scaled.
    Rounded([usize; 2]),
    /// It is scaled to the most that fits, unless it is whole tokens within the limits already.
    Filled([usize; 2]),
}

#[derive(Debug, Clone)]
pub struct Geometry {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square that makes a token, in patches.
    pub merge: usize,
    pub sizing: Sizing,
    /// The side of the squares within which most layers attend, in tokens.
    pub window: Option<usize>,
    /// The most patches along a side that the tower has positions for.
    pub longest_side: usize,
    /// For each colour, its mean and standard deviation.
    pub levels: [(f32, f32); 3],
}

/// Where a patch lies, counted in patches.
#[derive(Debug, Clone, Copy)]
pub struct Patch {
    pub row: usize,
    pub column: usize,
}

impl Geometry {
    pub(super) fn new(net: &Net, merge: usize, sizing: Sizing) -> Result<Self> {
        let levels: Vec<_> =
            net.req::<Vec<f32>>("image_mean")?.into_iter().zip(net.req::<Vec<f32>>("image_std")?).collect();
        let Ok(levels) = levels.try_into() else {
            crate::error::bail!("image_mean and image_std need three values each")
        };
        let patch = net.size("patch_size")?;
        ensure!(patch <= MAX_PATCH_SIDE, "patches have {patch} pixels a side: the limit is {MAX_PATCH_SIDE}");
        let geometry = Self { patch, merge, sizing, window: None, longest_side: MAX_PATCHES, levels };
        let most = MAX_PATCHES / (merge * merge);
        let wanted = geometry.most_tokens();
        ensure!(
            (1..=most).contains(&wanted),
            "an image may have {wanted} tokens: give --image-max-tokens from 1 to {most}"
        );
        Ok(geometry)
    }

    /// The side of a token, in pixels.
    pub fn side(&self) -> usize {
        self.patch * self.merge
    }

    pub fn most_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Square(side) => side * side,
            Sizing::Rounded([_, most]) | Sizing::Filled([_, most]) => most,
        }
    }

    /// The tokens across and down an image of this width and height, as transformers' processors choose them.
    pub fn grid(&self, size: [usize; 2]) -> Result<[usize; 2]> {
        let side = self.side();
        let [width, height] = size;
        let area = (width * height) as f64;
        let pixels_of = |tokens: usize| (tokens * side * side) as f64;
        let grid = match self.sizing {
            Sizing::Square(tokens) => [tokens; 2],
            Sizing::Rounded([least, most]) => {
                let is_thin = width.max(height) > MAX_ASPECT * width.min(height);
                ensure!(
                    !is_thin,
                    "the image is {width}x{height}: one side may be at most {MAX_ASPECT} times the other"
                );
                let rounded = size.map(|length| (length as f64 / side as f64).round_ties_even() as usize);
                if rounded[0] * rounded[1] > most {
                    let shrink = (area / pixels_of(most)).sqrt();
                    size.map(|length| (length as f64 / shrink / side as f64) as usize)
                } else if rounded[0] * rounded[1] < least {
                    let grow = (pixels_of(least) / area).sqrt();
                    size.map(|length| (length as f64 * grow / side as f64).ceil() as usize)
                } else {
                    rounded
                }
            }
            Sizing::Filled([least, most]) => {
                let own = size.map(|length| length / side);
                let is_whole =
                    size.iter().all(|length| length % side == 0) && (least..=most).contains(&(own[0] * own[1]));
                let scale = (pixels_of(most) / area).sqrt();
                match size.map(|length| (scale * length as f64 / side as f64) as usize) {
                    _ if is_whole => own,
                    [_, 0] => [width / height, 1],
                    [0, _] => [1, height / width],
                    scaled => scaled,
                }
            }
        };
        Ok(self.within_limits(grid))
    }

    /// Rounding up, or a side of less than one token, can pass the most. The longer side then gives way.
    fn within_limits(&self, grid: [usize; 2]) -> [usize; 2] {
        let longest = self.longest_side / self.merge;
        let [mut across, mut down] = grid.map(|tokens| tokens.clamp(1, longest));
        while across * down > self.most_tokens() {
            *(if across > down { &mut across } else { &mut down }) -= 1;
        }
        [across, down]
    }

    /// An image's windows, each with its tokens' places in reading order. Without windows it is all one.
    pub fn windows(&self, [across, down]: [usize; 2]) -> Vec<Vec<usize>> {
        let side = self.window.unwrap_or(across.max(down));
        let window = |top: usize, left: usize| {
            let row = move |row: usize| row * across + left..row * across + across.min(left + side);
            (top..down.min(top + side)).flat_map(row).collect()
        };
        (0..down).step_by(side).flat_map(|top| (0..across).step_by(side).map(move |left| window(top, left))).collect()
    }

    /// The patches of the token at this place.
    pub fn patches(&self, token: usize, across: usize) -> impl Iterator<Item = Patch> + use<> {
        let merge = self.merge;
        (0..merge * merge).map(move |at| Patch {
            row: token / across * merge + at / merge,
            column: token % across * merge + at % merge,
        })
    }

    /// Appends a patch as `[colour][y][x]`, from RGB pixels so many tokens wide.
    pub fn cut(&self, pixels: &[u8], across: usize, patch: Patch, out: &mut Vec<f32>) {
        for (colour, (mean, deviation)) in self.levels.into_iter().enumerate() {
            for y in patch.row * self.patch..(patch.row + 1) * self.patch {
                let line = &pixels[3 * (y * across * self.side() + patch.column * self.patch)..][..3 * self.patch];
                out.extend(
                    line[colour..].iter().step_by(3).map(|&level| (f32::from(level) / 255.0 - mean) / deviation),
                );
            }
        }
    }
}
