//! The functions that Python can call by name, each with its widths checked first.

use anyhow::{Result, bail};
use troupe_common::{limits, refuse};
use troupe_graph::Var;
use troupe_policy::distributions::{ActionValues, Deterministic, Noise, SquashedGaussian, Stochastic};

use crate::Recipe;
use crate::library::{self, Estimate, Ratio, Valued};

/// As a count of columns.
fn count(number: f64) -> Result<usize> {
    if !(1.0..=limits::RECIPE_COLUMNS as f64).contains(&number) || number.fract() != 0.0 {
        refuse!("a value cannot have {number} columns\n  fix: use a whole number from 1 to {}", limits::RECIPE_COLUMNS);
    }
    Ok(number as usize)
}

/// The width of a result with so many columns for each of these.
fn times(value: Var, times: usize) -> Result<usize> {
    count(value.width() as f64 * times as f64).map(|_| times)
}

fn group(value: Var, number: f64) -> Result<usize> {
    let group = count(number)?;
    anyhow::ensure!(value.width().is_multiple_of(group), "{} columns are no groups of {group}", value.width());
    Ok(group)
}

fn expect_width(what: &str, value: Var, width: usize) -> Result<Var> {
    if value.width() != width {
        refuse!(
            "{what} has {} numbers for each row, and must have {width}\n  fix: check the network's `outputs`, and each sum and slice",
            value.width()
        );
    }
    Ok(value)
}

fn single(what: &str, values: &[Var]) -> Result<()> {
    values.iter().try_for_each(|&value| expect_width(&format!("a value in {what}"), value, 1).map(drop))
}

/// Those whose operands have one width, or one column.
fn elementwise(name: &str, values: &[Var]) -> Result<Option<Var>> {
    let result: fn(&[Var]) -> Var = match (name, values.len()) {
        ("neg", 1) => |x| -x[0],
        ("exp", 1) => |x| x[0].exp(),
        ("log", 1) => |x| x[0].ln(),
        ("sqrt", 1) => |x| x[0].sqrt(),
        ("tanh", 1) => |x| x[0].tanh(),
        ("abs", 1) => |x| x[0].abs(),
        ("relu", 1) => |x| x[0].relu(),
        ("sigmoid", 1) => |x| x[0].sigmoid(),
        ("softplus", 1) => |x| x[0].softplus(),
        ("elu", 1) => |x| x[0].elu(),
        ("silu", 1) => |x| x[0].silu(),
        ("gelu", 1) => |x| x[0].gelu(),
        ("erf", 1) => |x| x[0].erf(),
        ("sin", 1) => |x| x[0].sin(),
        ("cos", 1) => |x| x[0].cos(),
        ("round", 1) => |x| x[0].round(),
        ("floor", 1) => |x| x[0].floor(),
        ("isfinite", 1) => |x| x[0].is_finite(),
        ("detach", 1) => |x| x[0].detach(),
        ("following", 1) => |x| library::following(x[0]),
        ("add", 2) => |x| x[0] + x[1],
        ("sub", 2) => |x| x[0] - x[1],
        ("mul", 2) => |x| x[0] * x[1],
        ("div", 2) => |x| x[0] / x[1],
        ("minimum", 2) => |x| x[0].min(x[1]),
        ("maximum", 2) => |x| x[0].max(x[1]),
        ("lt", 2) => |x| x[0].is_below(x[1]),
        ("eq", 2) => |x| x[0].equals(x[1]),
        ("log_ratio", 2) => |x| library::log_ratio(x[0], x[1]),
        ("where", 3) => |x| x[0].select(x[1], x[2]),
        _ => return Ok(None),
    };
    let widest = values.iter().map(|value| value.width()).max().unwrap_or(1);
    values
        .iter()
        .filter(|value| value.width() > 1)
        .try_for_each(|&value| expect_width("an operand", value, widest).map(drop))?;
    Ok(Some(result(values)))
}

fn columns(name: &str, values: &[Var], numbers: &[f64]) -> Result<Option<Var>> {
    Ok(Some(match (name, values, numbers) {
        ("counting", [], &[n]) => Var::counting(count(n)?),
        ("join", [_, ..], []) => {
            count(values.iter().map(|value| value.width() as f64).sum())?;
            Var::join(values)
        }
        ("columns", &[x], &[start, end]) if start >= 0.0 && end <= x.width() as f64 => {
            x.columns(start as usize..start as usize + count(end - start)?)
        }
        ("repeat", &[x], &[n]) => x.repeat(times(x, count(n)?)?),
        ("one_hot", &[x], &[n]) => x.one_hot(times(x, count(n)?)?),
        ("transpose", &[x], &[rows, columns]) => {
            group(x, rows * columns).and_then(|_| Ok(x.transposed(count(rows)?, count(columns)?)))?
        }
        ("sum", &[x], &[n]) => x.sums(group(x, n)?),
        ("max", &[x], &[n]) => x.maxima(group(x, n)?),
        ("argmax", &[x], &[n]) => x.argmax(group(x, n)?),
        ("log_softmax", &[x], &[n]) => x.log_softmax(group(x, n)?),
        ("ranks", &[x], &[n]) => x.ranks(times(x, group(x, n)?)?),
        ("scatter", &[x, positions], &[n]) => {
            x.scattered(expect_width("the positions", positions, x.width())?, times(x, group(x, n)?)?)
        }
        ("discounted_sum", &[terms, factors], []) => single(name, values).map(|()| terms.discounted_sum(factors))?,
        ("huber", &[x], &[threshold]) => library::huber(x, threshold),
        ("quantile_loss", &[quantiles, targets], &[threshold]) => {
            times(quantiles, targets.width()).map(|_| library::quantile_loss(quantiles, targets, threshold))?
        }
        ("projection", &[x, probabilities], &[low, high, atoms]) if low < high && atoms >= 2.0 => library::projection(
            x,
            expect_width("the probabilities", probabilities, x.width())?,
            low,
            high,
            times(x, count(atoms)?)?,
        ),
        _ => return Ok(None),
    }))
}

impl Recipe {
    /// Its greedy action, a sample, and whatever else it has. A `None` among `given` is a mask or a spread that is lacking.
    fn distribution(&mut self, name: &str, given: &[Option<Var>], numbers: &[f64]) -> Result<Option<Vec<Option<Var>>>> {
        let actions = self.actions().clone();
        let outputs = |outputs, width| expect_width("the distribution's input", outputs, width);
        let action =
            |action: Option<Var>| action.map(|action| expect_width("the action", action, actions.width())).transpose();
        let mask =
            |mask: Option<Var>| mask.map(|mask| expect_width("the mask", mask, actions.choices().sum())).transpose();
        match name {
            "squashed_gaussian" | "deterministic" => self.require_bounded_reals()?,
            "action_values" => self.require_one_choice()?,
            _ => {}
        }
        let draw = &mut |kind: Noise, width| self.noise(kind, width);
        Ok(Some(match (name, given, numbers) {
            ("stochastic", &[Some(x), log_std, legal, taken], []) => {
                if actions.reals() > 0 && log_std.is_none() {
                    refuse!(
                        "continuous actions need a `log_std`\n  fix: pass the policy network's, or more of its outputs"
                    );
                }
                let log_std = log_std.map(|spread| expect_width("`log_std`", spread, actions.reals())).transpose()?;
                let policy = Stochastic::new(&actions, outputs(x, actions.head_width())?, log_std, mask(legal)?);
                let log_prob = action(taken)?.map(|action| policy.log_prob(action));
                vec![
                    Some(policy.mode()),
                    Some(policy.sample(draw)),
                    log_prob,
                    Some(policy.entropy()),
                    policy.probabilities(),
                ]
            }
            ("squashed_gaussian", &[Some(x), taken], []) => {
                let policy = SquashedGaussian::new(outputs(x, 2 * actions.width())?);
                let (sample, its_log_prob) = policy.sample(draw);
                vec![
                    Some(policy.mode()),
                    Some(sample),
                    action(taken)?.map(|action| policy.log_prob(action)),
                    Some(its_log_prob),
                ]
            }
            ("deterministic", &[Some(x)], &[deviation]) => {
                let policy = Deterministic { outputs: outputs(x, actions.width())? };
                vec![Some(policy.mode()), Some(policy.sample(deviation, draw))]
            }
            ("action_values", &[Some(x), legal], &[epsilon]) => {
                let policy = ActionValues::new(outputs(x, actions.head_width())?, mask(legal)?);
                [policy.mode(), policy.sample(epsilon, draw), policy.best_value(), policy.probabilities(epsilon)]
                    .map(Some)
                    .into()
            }
            _ => return Ok(None),
        }))
    }

    pub(crate) fn function(&mut self, name: &str, given: &[Option<Var>], numbers: &[f64]) -> Result<Vec<Option<Var>>> {
        if let Some(results) = self.distribution(name, given, numbers)? {
            return Ok(results);
        }
        let values: Vec<Var> = given.iter().flatten().copied().collect();
        if let Some(result) =
            elementwise(name, &values)?.map_or_else(|| columns(name, &values, numbers), |found| Ok(Some(found)))?
        {
            return Ok(vec![Some(result)]);
        }
        let both = |Estimate { advantage, target }| vec![Some(advantage), Some(target)];
        Ok(match (name, &values[..], numbers) {
            ("gae", &[reward, value, next_value, goes_on], &[gamma, lambda]) => {
                single(name, &values)?;
                both(library::gae(Valued { reward, value, next_value, goes_on }, gamma, lambda))
            }
            ("vtrace", &[reward, value, next_value, goes_on, ratio], &[gamma, lambda, rho_clip, c_clip]) => {
                single(name, &values)?;
                both(library::vtrace(
                    Valued { reward, value, next_value, goes_on },
                    Ratio { ratio, rho_clip, c_clip },
                    gamma,
                    lambda,
                ))
            }
            ("mean_over_rows", &[x], []) => vec![Some(self.mean(x)?)],
            ("variance_over_rows", &[x], []) => vec![Some(self.variance(x)?)],
            ("normalised", &[x], []) => vec![Some(self.normalised(x)?)],
            ("normal", [], &[n]) => vec![Some(self.noise(Noise::Normal, count(n)?))],
            ("uniform", [], &[n]) => vec![Some(self.noise(Noise::Uniform, count(n)?))],
            _ => bail!("`{name}` does not take {} values and the numbers {numbers:?}", values.len()),
        })
    }
}
