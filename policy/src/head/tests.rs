use std::sync::Arc;

use serde_json::{Value, json};
use troupe_common::config::Config;
use troupe_common::origin::Rules;
use troupe_common::seed::Rng;
use troupe_common::space::{Space, Spaces};
use troupe_graph::Native;
use troupe_kernels::cpu::Cpu;

use super::*;
use crate::{Behaviour, Manner, Network, Policy};

fn places<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    if value.as_array().is_some_and(Vec::is_empty) {
        return found.push(value);
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| places(item, found)),
        Value::Object(entries) => entries.values_mut().for_each(|entry| places(entry, found)),
        leaf => found.push(leaf),
    }
}

#[test]
fn an_altered_head_is_refused_or_can_be_played_described_and_exported() {
    let vector = Space::vector(&[-1.0; 2], &[1.0; 2]);
    let mixed = Space::Tuple { items: vec![Space::discrete(3), vector.clone()] };
    let words = ["outputs", "value", "log_std", "mask", "action", "detach", "join", "repeat", "select", "sum", "exp"];
    let (mut rng, mut accepted) = (Rng(1), 0);
    for case in 0..6000 {
        let action = [mixed.clone(), vector.clone(), Space::discrete(3)][case % 3].clone();
        let spaces = Spaces::new(vector.clone(), action).with_masks();
        let actions = ActionLayout::new(&spaces);
        let heads = [Head::stochastic, Head::squashed_gaussian, |actions: &_| Head::action_values(actions, 0.1)];
        let head = heads[case % 3](&actions);
        assert_eq!(head.store().read(&actions).unwrap(), head);
        let mut stored = json!(head.store());
        for _ in 0..=rng.below(2) {
            let mut found = Vec::new();
            places(&mut stored, &mut found);
            *found.swap_remove(rng.below(found.len())) = match rng.below(8) {
                0 => words[rng.below(words.len())].into(),
                1 => json!({ "transpose": [rng.below(4), rng.below(4)] }),
                2 => [json!(u64::MAX), json!(1u64 << 33), json!(true), json!(false), json!(null)][rng.below(5)].clone(),
                _ => rng.below(12).into(),
            };
        }
        let Some(head) = StoredHead::deserialize(stored).ok().and_then(|stored| stored.read(&actions).ok()) else {
            continue;
        };
        accepted += 1;
        let settings = troupe_common::config::Network { hidden: vec![2], ..Config::default().network };
        let network = Network::new(&spaces, &settings, Rules::NEWEST, &[]).unwrap();
        let policy = Policy::untrained(Arc::new(network.with(head, Behaviour::default()).unwrap()), 0, true);
        let mut acting = policy.acting(&|plan, _| Ok(Box::new(Native::new(Cpu::new(1)?, plan)?))).unwrap();
        acting.add(&[0; 8], &vec![1; actions.mask_width], &[], |_| Rng(0));
        assert_eq!(acting.decide(Manner::Sampled).unwrap().count(), 1);
        assert!(policy.describe(1.0).is_object() && policy.to_onnx().is_ok());
    }
    assert!((200..3000).contains(&accepted), "{accepted}");
}

#[test]
fn an_oversized_head_is_refused() {
    let actions = ActionLayout::new(&Spaces::new(Space::discrete(2), Space::vector(&[-1.0], &[1.0])));
    let outputs = Given::Outputs.of_width(1);
    let deep = (0..Limits::DEPTH).fold(outputs, |x, _| x.tanh());
    for (greedy, why) in [(deep, "follow one another"), (outputs.repeat(1 << 30).sum(), "columns")] {
        let head = Head { decisions: Decisions::of(greedy, greedy), ..Head::deterministic(&actions, 0.1) };
        assert!(head.store().read(&actions).unwrap_err().to_string().contains(why));
    }
}
