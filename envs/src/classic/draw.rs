//! The built-in tasks' pictures.

use super::State;
use crate::Picture;

const INK: [u8; 3] = [40, 44, 52];
const WOOD: [u8; 3] = [204, 140, 80];
const GOAL: [u8; 3] = [60, 160, 90];

fn canvas(frames_per_second: f64) -> Picture {
    Picture::new(480, 320, frames_per_second)
}

/// Draws a link from a pivot at an angle from upright, and returns its other end.
fn link(picture: &mut Picture, pivot: [f64; 2], angle: f64, length: f64) -> [f64; 2] {
    let end = [pivot[0] + length * angle.sin(), pivot[1] + length * angle.cos()];
    picture.line(pivot, end, 0.035, WOOD);
    picture.line(pivot, pivot, 0.02, INK);
    end
}

pub fn cart_pole(&[x, _, angle, _]: &State) -> Picture {
    let (mut picture, x) = (canvas(50.0), x / 2.4 * 1.35);
    picture.line([-1.35, -0.48], [1.35, -0.48], 0.004, INK);
    picture.line([x - 0.1, -0.4], [x + 0.1, -0.4], 0.075, INK);
    link(&mut picture, [x, -0.36], angle, 0.7);
    picture
}

pub fn acrobot(&[upper, lower, ..]: &State) -> Picture {
    let mut picture = canvas(15.0);
    picture.line([-1.5, 0.45], [1.5, 0.45], 0.004, GOAL);
    let elbow = link(&mut picture, [0.0; 2], std::f64::consts::PI - upper, 0.45);
    link(&mut picture, elbow, std::f64::consts::PI - upper - lower, 0.45);
    picture
}

pub fn mountain_car(state: &State) -> Picture {
    let mut picture = canvas(30.0);
    let ground = |position: f64, above: f64| [(position + 0.3) / 0.6, 0.6 * (3.0 * position).sin() - 0.1 + above];
    for position in (0..60).map(|i| -1.2 + 0.03 * f64::from(i)) {
        picture.line(ground(position, 0.0), ground(position + 0.03, 0.0), 0.006, INK);
    }
    picture.line(ground(0.5, 0.0), ground(0.5, 0.25), 0.012, GOAL);
    picture.line(ground(state[0] - 0.03, 0.07), ground(state[0] + 0.03, 0.07), 0.05, WOOD);
    picture
}

pub fn pendulum(state: &State) -> Picture {
    let mut picture = canvas(20.0);
    link(&mut picture, [0.0; 2], -state[0], 0.8);
    picture
}
