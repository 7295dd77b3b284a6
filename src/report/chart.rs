//! Curves as SVG: each series is the mean of its runs, with a band of one standard deviation.

use maud::{Markup, html};
use troupe_common::metrics::mean_and_deviation;

const SAMPLES: usize = 240;
/// The plot's left, top, right and bottom in a picture of 560 by 340.
const FRAME: [f64; 4] = [58.0, 10.0, 540.0, 295.0];

/// Points in the order of x.
pub type Curve = Vec<(f64, f64)>;

pub struct Series<'a> {
    pub name: &'a str,
    pub colour: &'static str,
    pub curves: Vec<Curve>,
}

fn at(curve: &Curve, x: f64) -> Option<f64> {
    let after = curve.partition_point(|point| point.0 < x);
    let (x1, y1) = *curve.get(after)?;
    if x1 == x {
        return Some(y1);
    }
    let (x0, y0) = curve[after.checked_sub(1)?];
    Some(y0 + (y1 - y0) * (x - x0) / (x1 - x0))
}

/// Each x with the mean and standard deviation of the curves that reach it.
fn summarise(curves: &[Curve]) -> Vec<[f64; 3]> {
    let mut all: Vec<f64> = curves.iter().flatten().map(|point| point.0).collect();
    all.sort_by(f64::total_cmp);
    all.dedup();
    let picked = all.iter().step_by(all.len().div_ceil(SAMPLES).max(1)).chain(all.last());
    let summary = |&x: &f64| {
        let (mean, deviation) = mean_and_deviation(&curves.iter().filter_map(|curve| at(curve, x)).collect::<Vec<_>>());
        [x, mean, deviation]
    };
    picked.map(summary).collect()
}

/// Round numbers that cover `low..=high`.
fn ticks(low: f64, high: f64) -> Vec<f64> {
    let span = Some((high - low).max(1e-3 * high.abs())).filter(|span| *span > 0.0).unwrap_or(1.0);
    let power = 10f64.powf((span / 6.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| span / step <= 6.0)
        .unwrap_or(10.0 * power);
    let (first, last) = ((low / step).floor() as i64, (high / step).ceil() as i64);
    (first..=last.max(first + 1)).map(|i| i as f64 * step).collect()
}

fn label(value: f64) -> String {
    let (value, unit) = match value.abs() {
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let rounded: f64 = format!("{value:.6e}").parse().expect("a float's own text");
    if rounded != 0.0 && rounded.abs() < 1e-4 { format!("{rounded:e}") } else { format!("{rounded}{unit}") }
}

/// Nothing, where no series has a point.
pub fn chart(title: &str, x_name: &str, series: &[Series]) -> Markup {
    let lines: Vec<Vec<[f64; 3]>> = series.iter().map(|series| summarise(&series.curves)).collect();
    let points = || lines.iter().flatten();
    let Some(right) = points().map(|[x, ..]| *x).reduce(f64::max) else { return html! {} };
    let (low, high) = points().fold((f64::MAX, f64::MIN), |(low, high), [_, mean, deviation]| {
        (low.min(mean - deviation), high.max(mean + deviation))
    });
    let (xs, ys, [left_edge, top, right_edge, bottom]) = (ticks(0.0, right), ticks(low, high), FRAME);
    let place = |value: f64, ticks: &[f64], from: f64, to: f64| {
        (10.0 * (from + (to - from) * (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0]))).round() / 10.0
    };
    let (x_of, y_of) = (|x| place(x, &xs, left_edge, right_edge), |y| place(y, &ys, bottom, top));
    let edge = |line: &[[f64; 3]], side: f64| {
        line.iter()
            .map(|[x, mean, deviation]| format!("{},{} ", x_of(*x), y_of(mean + side * deviation)))
            .collect::<Vec<_>>()
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox="0 0 560 340" role="img" aria-label=(title) {
                @for &y in &ys {
                    line x1=(left_edge) x2=(right_edge) y1=(y_of(y)) y2=(y_of(y)) {}
                    text x=(left_edge - 6.0) y=(y_of(y) + 4.0) text-anchor="end" { (label(y)) }
                }
                @for &x in &xs {
                    text x=(x_of(x)) y=(bottom + 18.0) text-anchor="middle" { (label(x)) }
                }
                text x=((left_edge + right_edge) / 2.0) y=(bottom + 38.0) text-anchor="middle" { (x_name) }
                @for (series, line) in series.iter().zip(&lines) {
                    @if series.curves.len() > 1 {
                        polygon fill=(series.colour) points=(edge(line, 1.0).into_iter().chain(edge(line, -1.0).into_iter().rev()).collect::<String>()) {}
                    }
                    polyline stroke=(series.colour) points=(edge(line, 0.0).concat()) { title { (series.name) } }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_averaged_where_they_overlap_and_a_longer_one_goes_on_alone() {
        let found = summarise(&[vec![(0.0, 0.0), (4.0, 8.0)], vec![(0.0, 2.0), (1.0, 6.0)]]);
        assert_eq!(found[..3], [[0.0, 1.0, 1.0], [1.0, 4.0, 2.0], [4.0, 8.0, 0.0]]);
    }

    #[test]
    fn ticks_cover_any_range_even_an_empty_one() {
        for (low, high) in [(0.0, 0.0), (500.0, 500.0), (-1633.0, -150.2), (0.001, 0.96), (1e-9, 8e-9), (-3e30, 1e30)] {
            let ticks = ticks(low, high);
            assert!((2..=9).contains(&ticks.len()) && ticks[0] <= low && high <= ticks[ticks.len() - 1], "{ticks:?}");
        }
    }
}
