//! Curves as SVG: each series is the mean of its runs, with its 95% confidence interval as a band.

use maud::{Markup, html};

use super::statistics::Estimate;

const SAMPLES: usize = 240;
pub const SIZE: [usize; 2] = [560, 340];
/// The plot's left, top, right and bottom.
const FRAME: [f64; 4] = [70.0, 10.0, 540.0, 295.0];

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"];
const DASHES: [&str; 3] = ["none", "7 4", "2 4"];

/// How the series with this number is drawn.
#[derive(Clone, Copy)]
pub struct Style(pub usize);

impl Style {
    fn colour(self) -> &'static str {
        COLOURS[self.0 % COLOURS.len()]
    }

    pub fn line(self, points: &str, name: &str) -> Markup {
        html! {
            polyline points=(points) fill="none" stroke=(self.colour()) stroke-width="2" stroke-linejoin="round"
                stroke-dasharray=(DASHES[self.0 / COLOURS.len() % DASHES.len()]) { title { (text(name)) } }
        }
    }
}

/// XML allows no control characters, escaped or not.
pub fn text(name: &str) -> String {
    name.replace(char::is_control, "?")
}

/// Points in the order of x.
pub type Curve = Vec<(f64, f64)>;

pub struct Series<'a> {
    pub name: &'a str,
    pub style: Style,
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

/// Each x with the mean of the curves that reach it, and the ends of that mean's interval.
fn summarise(curves: &[Curve]) -> Vec<[f64; 4]> {
    let mut all: Vec<f64> = curves.iter().flatten().map(|point| point.0).collect();
    all.sort_by(f64::total_cmp);
    all.dedup();
    let picked = all.iter().step_by(all.len().div_ceil(SAMPLES).max(1)).chain(all.last());
    let summary = |&x: &f64| {
        let Estimate { mean, interval } =
            Estimate::of_mean(&curves.iter().filter_map(|own| at(own, x)).collect::<Vec<_>>())?;
        let [low, high] = interval.unwrap_or([mean; 2]);
        Some([x, mean, low, high])
    };
    picked.filter_map(summary).collect()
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

/// What goes into an `svg` of [`SIZE`]. `None` where no series has a point.
pub fn chart(x_name: &str, y_name: &str, series: &[Series]) -> Option<Markup> {
    let lines: Vec<Vec<[f64; 4]>> = series.iter().map(|series| summarise(&series.curves)).collect();
    let right = lines.iter().flatten().map(|[x, ..]| *x).reduce(f64::max)?;
    // Few runs give very wide bands, so the axis is fitted to the runs themselves.
    let values = series.iter().flat_map(|own| &own.curves).flatten().map(|point| point.1);
    let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    let (xs, ys) = (ticks(0.0, right), ticks(low, high));
    let [left_edge, top, right_edge, bottom] = FRAME;
    let place = |value: f64, ticks: &[f64], from: f64, to: f64| {
        let share = ((value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0])).clamp(0.0, 1.0);
        (10.0 * (from + (to - from) * share)).round() / 10.0
    };
    let (x_of, y_of) = (|x| place(x, &xs, left_edge, right_edge), |y| place(y, &ys, bottom, top));
    let edge = |line: &[[f64; 4]], which: usize| -> Vec<String> {
        line.iter().map(|point| format!("{},{} ", x_of(point[0]), y_of(point[which]))).collect()
    };
    let band = |line| edge(line, 3).into_iter().chain(edge(line, 2).into_iter().rev()).collect::<String>();
    Some(html! {
        g font-size="12" fill="currentColor" {
            @for &y in &ys {
                line x1=(left_edge) x2=(right_edge) y1=(y_of(y)) y2=(y_of(y)) stroke="#888" stroke-opacity="0.3" {}
                text x=(left_edge - 6.0) y=(y_of(y) + 4.0) text-anchor="end" { (label(y)) }
            }
            @for &x in &xs {
                text x=(x_of(x)) y=(bottom + 18.0) text-anchor="middle" { (label(x)) }
            }
            text x=((left_edge + right_edge) / 2.0) y=(bottom + 38.0) text-anchor="middle" { (x_name) }
            text transform={ "translate(14 " ((top + bottom) / 2.0) ") rotate(-90)" } text-anchor="middle" { (text(y_name)) }
        }
        @for (series, line) in series.iter().zip(&lines).filter(|(series, _)| series.curves.len() > 1) {
            polygon fill=(series.style.colour()) opacity="0.16" points=(band(line)) {}
        }
        @for (series, line) in series.iter().zip(&lines) { (series.style.line(&edge(line, 1).concat(), series.name)) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_averaged_where_they_overlap_and_a_longer_one_goes_on_alone() {
        let found = summarise(&[vec![(0.0, 0.0), (4.0, 8.0)], vec![(0.0, 2.0), (1.0, 6.0)]]);
        assert_eq!([found[0][1], found[1][1]], [1.0, 4.0]);
        // Student's t is 12.706 with one degree of freedom.
        assert!((found[1][3] - (4.0 + 2.0 * 12.706)).abs() < 1e-2 && found[2] == [4.0, 8.0, 8.0, 8.0]);
    }

    #[test]
    fn ticks_cover_any_range_even_an_empty_one() {
        for (low, high) in [(0.0, 0.0), (500.0, 500.0), (-1633.0, -150.2), (0.001, 0.96), (1e-9, 8e-9), (-3e30, 1e30)] {
            let ticks = ticks(low, high);
            assert!((2..=9).contains(&ticks.len()) && ticks[0] <= low && high <= ticks[ticks.len() - 1], "{ticks:?}");
        }
    }
}
