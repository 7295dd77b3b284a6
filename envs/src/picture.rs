//! What an environment looks like, for videos.

/// One frame.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Picture {
    pub width: usize,
    pub height: usize,
    /// Red, green and blue for each pixel, row by row from the top.
    pub pixels: Vec<u8>,
    pub frames_per_second: f64,
}

impl Picture {
    /// A white one.
    pub fn new(width: usize, height: usize, frames_per_second: f64) -> Self {
        Self { width, height, pixels: vec![u8::MAX; 3 * width * height], frames_per_second }
    }

    /// Draws a line with round ends. Points count from the centre, with y upwards and 1 at the top edge.
    pub(crate) fn line(&mut self, from: [f64; 2], to: [f64; 2], radius: f64, colour: [u8; 3]) {
        let unit = self.height as f64 / 2.0;
        let [[x0, y0], [x1, y1]] = [from, to].map(|[x, y]| [self.width as f64 / 2.0 + x * unit, unit - y * unit]);
        let (radius, dx, dy) = (radius * unit, x1 - x0, y1 - y0);
        let around = |a: f64, b: f64, size: usize| {
            (a.min(b) - radius - 1.0) as usize..((a.max(b) + radius + 2.0) as usize).min(size)
        };
        for row in around(y0, y1, self.height) {
            for column in around(x0, x1, self.width) {
                let (x, y) = (column as f64 - x0, row as f64 - y0);
                let along = ((x * dx + y * dy) / (dx * dx + dy * dy + 1e-9)).clamp(0.0, 1.0);
                let cover = (radius + 0.5 - (x - along * dx).hypot(y - along * dy)).clamp(0.0, 1.0);
                for (old, new) in self.pixels[3 * (row * self.width + column)..].iter_mut().zip(colour) {
                    *old = (f64::from(*old) * (1.0 - cover) + f64::from(new) * cover) as u8;
                }
            }
        }
    }
}
