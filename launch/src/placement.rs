//! Which rank learns, and on which GPU. A pure function, so that every rank finds the same answer.

use troupe_common::error::Refusal;
use troupe_common::roles::{DeviceSpec, Member, Rank, Role};
use troupe_common::{refuse, say};

use crate::Hardware;
use crate::diagnosis::gpu_problem;

/// What the user asked for.
pub struct PlacementRequest<'a> {
    /// The learner's.
    pub device: &'a DeviceSpec,
    pub place: &'a [String],
    /// Why this run's network cannot use any GPU, with the fix.
    pub cpu_only: Option<&'a str>,
    /// Whether there is no launcher, so that all roles see what this process does.
    pub is_alone: bool,
}

/// Why there is no placement, and the rank that could not have what it was asked for.
#[derive(Debug)]
pub struct Unplaced {
    pub rank: Rank,
    pub refusal: Refusal,
}

/// One that is about no single rank counts as the first's.
impl From<Refusal> for Unplaced {
    fn from(refusal: Refusal) -> Self {
        Self { rank: Rank(0), refusal }
    }
}

/// A role and device for each rank. By default the lowest rank that sees a usable GPU learns on it.
///
/// Two roles share a GPU only if the user gave both `cuda`, and `auto` never takes one that is in use.
pub fn place(all_hardware: &[Hardware], request: &PlacementRequest) -> Result<Vec<Member>, Unplaced> {
    let asked = if request.place.is_empty() {
        by_default(all_hardware, request)
    } else {
        as_written(all_hardware.len(), request)?
    };
    let mut order: Vec<usize> = (0..all_hardware.len()).collect();
    order.sort_by_key(|&rank| {
        (asked[rank].1 == DeviceSpec::Auto, asked[rank].1 == DeviceSpec::Cuda, asked[rank].0 == Role::Actor)
    });
    let (mut members, mut taken) = (Vec::new(), Vec::new());
    for rank in order {
        let ((role, device), hardware) = (&asked[rank], &all_hardware[rank]);
        let index = choose(rank, all_hardware, device, request, &taken)
            .map_err(|refusal| Unplaced { rank: Rank(rank), refusal })?;
        let gpu = index.map(|index| &hardware.cuda.gpus[index]);
        let why = match (gpu, device) {
            (Some(_), DeviceSpec::Auto | DeviceSpec::Cuda) if request.place.is_empty() && request.is_alone => {
                "the first usable GPU".into()
            }
            (Some(_), DeviceSpec::Auto | DeviceSpec::Cuda) if request.place.is_empty() => {
                "the lowest rank that sees a usable GPU".into()
            }
            (None, DeviceSpec::Auto) => {
                match (request.cpu_only, gpu_problem(hardware).filter(|_| hardware.usable().next().is_none())) {
                    (Some(reason), _) => reason.lines().next().unwrap_or_default().into(),
                    (_, Some((what, _))) => format!("no usable GPU: {what}"),
                    _ => "each GPU that it sees is in use by another rank".into(),
                }
            }
            (None, _) if *role == Role::Actor => "actors get no GPU unless --place gives one".into(),
            _ => format!("{device} was asked for"),
        };
        taken.extend(gpu.map(|gpu| &gpu.uuid));
        let (device, gpu_uuid) =
            (index.map_or("cpu".into(), |index| format!("cuda:{index}")), gpu.map(|gpu| gpu.uuid.clone()));
        members.push(Member {
            rank: Some(Rank(rank)),
            host: hardware.host.clone(),
            pid: None,
            role: *role,
            device,
            gpu_uuid,
            why,
        });
    }
    members.sort_by_key(|member| member.rank);
    Ok(members)
}

/// What a role that asked for any GPU is to try, in turn, if the one that it was given is full or held by another job.
pub fn spares(member: &Member, members: &[Member], hardware: &Hardware, request: &PlacementRequest) -> Vec<Member> {
    let written =
        member.rank.zip(as_written(members.len(), request).ok()).map(|(Rank(rank), asked)| asked[rank].1.clone());
    if member.gpu_uuid.is_none()
        || !matches!(written.as_ref().unwrap_or(request.device), DeviceSpec::Auto | DeviceSpec::Cuda)
    {
        return Vec::new();
    }
    let free =
        hardware.usable().filter(|(_, gpu)| members.iter().all(|other| other.gpu_uuid.as_ref() != Some(&gpu.uuid)));
    free.map(|(index, gpu)| Member {
        device: format!("cuda:{index}"),
        gpu_uuid: Some(gpu.uuid.clone()),
        why: "the first usable GPU that no other job has filled or holds".into(),
        ..member.clone()
    })
    .collect()
}

/// The positions among a rank's usable GPUs that `device` could mean.
fn matches(hardware: &Hardware, device: &DeviceSpec) -> Vec<usize> {
    let fits = |&index: &usize| match device {
        DeviceSpec::Cpu => false,
        DeviceSpec::Auto | DeviceSpec::Cuda => true,
        DeviceSpec::Index(wanted) => index == *wanted,
        DeviceSpec::Uuid(start) => hardware.cuda.gpus[index].uuid.starts_with(start),
    };
    hardware.usable().map(|(index, _)| index).filter(fits).collect()
}

fn by_default(all_hardware: &[Hardware], request: &PlacementRequest) -> Vec<(Role, DeviceSpec)> {
    let fitting = all_hardware
        .iter()
        .position(|hardware| request.cpu_only.is_none() && !matches(hardware, request.device).is_empty());
    // Where none will do, a rank that sees some GPU has the most to say about why.
    let nearest = all_hardware.iter().position(|hardware| {
        !hardware.cuda.gpus.is_empty() && !matches!(request.device, DeviceSpec::Auto | DeviceSpec::Cpu)
    });
    let mut asked = vec![(Role::Actor, DeviceSpec::Cpu); all_hardware.len()];
    asked[fitting.or(nearest).unwrap_or(0)] = (Role::Learner, request.device.clone());
    asked
}

fn as_written(size: usize, request: &PlacementRequest) -> Result<Vec<(Role, DeviceSpec)>, Refusal> {
    let (mut asked, mut rest) = (vec![None; size], None);
    for spec in request.place {
        let malformed = |why: &str| {
            Refusal(format!(
                "cannot read the placement `{spec}`: {why}\n  fix: write RANKS=ROLE[:DEVICE], as in 2=learner:cuda:1, 1-3=actor or rest=actor:cpu"
            ))
        };
        let (ranks, what) = spec.split_once('=').ok_or_else(|| malformed("it has no `=`"))?;
        let (role, device) = what.split_once(':').map_or((what, None), |(role, device)| (role, Some(device)));
        let device = device.map(str::parse::<DeviceSpec>).transpose().map_err(|why| malformed(&why))?;
        let wish = match (role.trim().to_lowercase().as_str(), device) {
            ("actor", device) => (Role::Actor, device.unwrap_or(DeviceSpec::Cpu)),
            ("learner", Some(device)) if ![&DeviceSpec::Auto, &device].contains(&request.device) => {
                refuse!(
                    "the learner's device is {device} in `{spec}`, and {} in --device\n  fix: give it in one place",
                    request.device
                )
            }
            ("learner", device) => (Role::Learner, device.unwrap_or(request.device.clone())),
            _ => return Err(malformed("a role is `learner` or `actor`")),
        };
        if ranks.trim().eq_ignore_ascii_case("rest") {
            if rest.replace(wish).is_some() {
                refuse!("the placement names `rest` twice\n  fix: keep one");
            }
            continue;
        }
        for range in ranks.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let ends = first.trim().parse::<usize>().ok().zip(last.trim().parse::<usize>().ok());
            let (first, last) =
                ends.filter(|(first, last)| first <= last).ok_or_else(|| malformed("RANKS is 2, 1-3, 1,3 or rest"))?;
            if last >= size {
                refuse!(
                    "`{spec}` names rank {last}, which does not exist: the ranks are 0 to {}\n  fix: name one of those, or start more",
                    size - 1
                );
            }
            if let Some(rank) = (first..=last).find(|&rank| asked[rank].replace(wish.clone()).is_some()) {
                refuse!("the placement names rank {rank} twice\n  fix: give each rank one role");
            }
        }
    }
    let rest = rest.unwrap_or((Role::Actor, DeviceSpec::Cpu));
    let asked: Vec<_> = asked.into_iter().map(|wish| wish.unwrap_or(rest.clone())).collect();
    match &(0..size).filter(|&rank| asked[rank].0 == Role::Learner).collect::<Vec<_>>()[..] {
        [_] => Ok(asked),
        [] => refuse!("the placement has no learner\n  fix: add one, as in --place 0=learner"),
        several => refuse!(
            "the placement has {} learners, on ranks {several:?}, and a run has exactly one\n  fix: make the others actors",
            several.len()
        ),
    }
}

fn choose(
    rank: usize,
    all_hardware: &[Hardware],
    device: &DeviceSpec,
    request: &PlacementRequest,
    taken: &[&String],
) -> Result<Option<usize>, Refusal> {
    let hardware = &all_hardware[rank];
    let users = |index: &usize| taken.iter().filter(|uuid| ***uuid == hardware.cuda.gpus[*index].uuid).count();
    let name = if request.is_alone { "this process".into() } else { format!("rank {rank} ({})", hardware.host) };
    let (candidates, who) = (matches(hardware, device), format!("{name} was asked for {device}"));
    match (device, request.cpu_only, &candidates[..]) {
        (DeviceSpec::Cpu, ..) | (DeviceSpec::Auto, Some(_), _) => Ok(None),
        (DeviceSpec::Auto, ..) => Ok(candidates.into_iter().find(|index| users(index) == 0)),
        (_, Some(reason), _) => refuse!("{who}, but {reason}"),
        (DeviceSpec::Uuid(_), _, [_, _, ..]) => refuse!(
            "{who}, which is the start of {} UUIDs\n  fix: give more of it; `troupe doctor` lists them",
            candidates.len()
        ),
        (_, _, [_, ..]) => Ok(candidates.into_iter().min_by_key(users)),
        (_, _, []) => {
            let seen: Vec<String> =
                hardware.usable().map(|(index, gpu)| format!("cuda:{index} is {}", gpu.uuid)).collect();
            let sees = if seen.is_empty() {
                "no usable GPU".into()
            } else {
                format!("{} ({})", say::count(seen.len(), "GPU"), seen.join(", "))
            };
            let (what, fix) = gpu_problem(hardware)
                .map(|(what, fix)| (format!("\n  {what}"), fix))
                .unwrap_or((String::new(), "use one of those".into()));
            let other = all_hardware.iter().position(|other| !matches(other, device).is_empty());
            let other =
                other.map(|other| format!("; or place the role on rank {other}, which sees it")).unwrap_or_default();
            refuse!("{who}, but it sees {sees}{what}\n  fix: {fix}{other}")
        }
    }
}

/// The placement for people, with neighbouring ranks that are alike on one line.
pub fn table(members: &[Member], all_hardware: &[Hardware]) -> String {
    let alike =
        |a: &Member, b: &Member| (&a.host, a.role, &a.gpu_uuid, &a.why) == (&b.host, b.role, &b.gpu_uuid, &b.why);
    let mut rows = vec![["rank", "host", "role", "device", "why"].map(String::from)];
    for run in members.chunk_by(alike) {
        let (member, first) = (&run[0], run[0].rank.map_or(0, |rank| rank.0));
        let ranks = if run.len() == 1 { first.to_string() } else { format!("{first}-{}", first + run.len() - 1) };
        let gpu = all_hardware[first].cuda.gpus.iter().find(|gpu| Some(&gpu.uuid) == member.gpu_uuid.as_ref());
        let device = gpu.map_or(member.device.clone(), |gpu| format!("{} ({}, {})", member.device, gpu.name, gpu.uuid));
        rows.push([ranks, member.host.clone(), member.role.to_string(), device, member.why.clone()]);
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter()
        .map(|[rank, host, role, device, why]| format!("{rank:a$}  {host:b$}  {role:c$}  {device:d$}  {why}"))
        .collect::<Vec<_>>()
        .join("\n")
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Cuda, Gpu, Library};

    pub fn hardware(gpus: &[usize]) -> Hardware {
        let library = Some(Library { path: "lib".into(), version: Some("13.0".into()), misfit: None });
        let gpus = gpus
            .iter()
            .map(|card| Gpu {
                uuid: format!("GPU-{card}a"),
                name: "card".into(),
                memory: 1,
                architecture: 90,
                usable: true,
            })
            .collect();
        Hardware {
            cuda: Cuda { gpus, driver: library.clone(), cublas: library.clone(), nvrtc: library, ..Cuda::default() },
            ..Hardware::default()
        }
    }

    fn attempt(all_hardware: &[Hardware], device: &str, specs: &[String]) -> Result<Vec<Member>, Refusal> {
        place(
            all_hardware,
            &PlacementRequest { device: &device.parse().unwrap(), place: specs, cpu_only: None, is_alone: false },
        )
        .map_err(|unplaced| unplaced.refusal)
    }

    #[test]
    fn mistakes_are_refused_by_name() {
        for (device, specs, expected) in [
            ("auto", "4=learner", "rank 4, which does not exist"),
            ("auto", "0=learner 0-1=actor", "rank 0 twice"),
            ("auto", "1=actor", "no learner"),
            ("auto", "0=actor rest=learner", "2 learners"),
            ("auto", "0=learner:cuda", "place the role on rank 1"),
            ("auto", "1=learner:cuda:GPU-9", "cuda:1 is GPU-12a"),
            ("auto", "2-1=learner", "RANKS is"),
            ("auto", "0=boss", "`learner` or `actor`"),
            ("cuda:2", "", "rank 1 () was asked for cuda:2, but it sees 2 GPUs"),
            ("cuda:GPU-1", "", "start of 2 UUIDs"),
            ("cpu", "1=learner:cuda", "one place"),
        ] {
            let specs: Vec<String> = specs.split_whitespace().map(String::from).collect();
            let message = attempt(&[hardware(&[]), hardware(&[1, 12]), hardware(&[])], device, &specs).unwrap_err().0;
            assert!(message.contains(expected), "{message}");
        }
    }

    fn all_hardware() -> impl Strategy<Value = Vec<Hardware>> {
        let inherited = prop::sample::subsequence(vec![0, 1, 2], 0..=3).prop_shuffle();
        prop::collection::vec(inherited.prop_map(|cards| hardware(&cards)), 2..6)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn by_default_the_lowest_rank_with_a_gpu_learns_and_no_other_has_one(all_hardware in all_hardware()) {
            let first = all_hardware.iter().position(|hardware| !hardware.cuda.gpus.is_empty());
            for (rank, member) in attempt(&all_hardware, "auto", &[]).unwrap().iter().enumerate() {
                prop_assert_eq!(member.role == Role::Learner, rank == first.unwrap_or(0));
                prop_assert_eq!(member.gpu_uuid.is_some(), Some(rank) == first);
            }
        }

        #[test]
        fn any_placement_has_one_learner_widens_no_mask_and_shares_no_card_unasked(
            all_hardware in all_hardware(),
            devices in prop::collection::vec(prop::sample::select(vec!["", "", ":cpu", ":auto", ":cuda", ":cuda:0", ":cuda:1", ":cuda:GPU-2"]), 6),
            learner in 0..5usize,
        ) {
            let role = |rank| if rank == learner { "learner" } else { "actor" };
            let specs: Vec<String> = (0..all_hardware.len()).map(|rank| format!("{rank}={}{}", role(rank), devices[rank])).collect();
            let answer = attempt(&all_hardware, "auto", &specs);
            // Other ranks work from what came over the wire, and the order of the options must not matter either.
            let received: Vec<Hardware> = serde_json::from_str(&serde_json::to_string(&all_hardware).unwrap()).unwrap();
            prop_assert_eq!(&answer, &attempt(&received, "auto", &specs.iter().rev().cloned().collect::<Vec<_>>()));
            let Ok(members) = answer else {
                prop_assert!(learner >= all_hardware.len() || specs.iter().any(|spec| spec.contains("cuda")));
                return Ok(());
            };
            prop_assert_eq!(members.iter().filter(|member| member.role == Role::Learner).count(), 1);
            for (rank, member) in members.iter().enumerate() {
                prop_assert!(member.gpu_uuid.is_some() || !devices[rank].contains("cuda"));
                let Some(uuid) = &member.gpu_uuid else { continue };
                let index: usize = member.device["cuda:".len()..].parse().unwrap();
                prop_assert_eq!(&all_hardware[rank].cuda.gpus[index].uuid, uuid);
                let is_shared = members.iter().filter(|other| other.gpu_uuid == member.gpu_uuid).count() > 1;
                prop_assert!(devices[rank].contains("cuda") || !is_shared && (rank == learner || devices[rank] == ":auto"));
            }
        }
    }
}
