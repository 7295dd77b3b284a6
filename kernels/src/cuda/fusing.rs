//! Turning the launches of one block of rows into a few, since on small layers a launch costs more than its arithmetic.
//!
//! Stages in which no row reads another become one kernel between each two rounds of cuBLAS's products, and all sums
//! over rows one more. Each number is worked out in the same order as without this, so the bits are the same.
#![allow(unsafe_code, reason = "FFI")]

use std::ops::Range;

use super::handles::Function;
use super::launch::{Argument, BLOCK, Product};
use super::{Cuda, PARTIAL_BYTES, SHARES};
use crate::Buffer;

/// With more, each kernel fills the card by itself.
pub(super) const MOST_ROWS: usize = 8192;
/// These three are as in `fused.cu`.
const BLOCK_ROWS: usize = 8;
const WORDS: usize = 500;
const KINDS: [&str; 10] = [
    "",
    "gather",
    "copy_rows",
    "dense",
    "dense_input_gradient",
    "activate",
    "derive",
    "dense_weight_gradient",
    "bias_gradient",
    SUMMARIES,
];
const SUMMARIES: &str = "summaries";

/// A kernel's launch, whose arguments are its parameters in order.
pub(super) struct Launch {
    pub function: Function,
    pub blocks: [usize; 3],
    pub arguments: Vec<Argument>,
}

pub(super) enum Work {
    /// It writes its last argument, which is a matrix.
    Layer(Launch),
    /// With its number, and its count of summaries.
    Program(Launch, usize, usize),
    Product(Product),
}

struct Waiting {
    work: Work,
    /// Even for a kernel, and odd for a product. Nothing reads what a later round writes.
    round: usize,
    writes: Range<u64>,
}

pub(super) struct Queue {
    /// `fused_rows` and `fused_sums`.
    kernels: [Function; 2],
    rows: usize,
    waiting: Vec<Waiting>,
    sums: Vec<u64>,
    /// The blocks of those sums, and the addresses that they add to.
    sum_blocks: usize,
    summed: Vec<u64>,
    /// Whether any launch has been saved.
    pub has_fused: bool,
}

impl Queue {
    pub fn new(kernels: [Function; 2]) -> Self {
        Self {
            kernels,
            rows: 0,
            waiting: Vec::new(),
            sums: Vec::new(),
            sum_blocks: 0,
            summed: Vec::new(),
            has_fused: false,
        }
    }
}

fn kind(name: &str) -> usize {
    KINDS.iter().position(|known| *known == name).expect("only these kernels are fused")
}

fn encoded(kind: usize, arguments: &[Argument]) -> Vec<u64> {
    let head = (kind | arguments.len() << 32) as u64;
    [head].into_iter().chain(arguments.iter().flat_map(|argument| argument.first_words())).collect()
}

impl Work {
    fn encoded(&self) -> Option<Vec<u64>> {
        match self {
            Self::Layer(launch) => Some(encoded(kind(&launch.function.name), &launch.arguments)),
            Self::Program(launch, number, _) => Some(encoded(KINDS.len() + number, &launch.arguments)),
            Self::Product(_) => None,
        }
    }
}

impl Cuda {
    fn with_queue(&self, work: impl FnOnce(&mut Queue)) {
        self.queue.lock().expect("no holder panics").as_mut().map(work);
    }

    fn start(&self, work: Work) {
        match work {
            // SAFETY: whoever made the launch has vouched for it, and a pass keeps its buffers until its block has ended.
            Work::Layer(launch) | Work::Program(launch, ..) => unsafe { self.start_kernel(&launch) },
            Work::Product(product) => self.start_product(product),
        }
    }

    /// Starts it now or, in a fused capture, by the block's end. `touches` has its matrices, and last the one that it writes.
    ///
    /// # Safety
    /// As for [`Cuda::launch`].
    pub(super) unsafe fn stage(&self, work: Work, rows: usize, touches: &[Range<u64>]) {
        let mut queue = self.queue.lock().expect("no holder panics");
        let Some(queue) = queue.as_mut() else { return self.start(work) };
        if queue.rows != rows {
            self.start_stages(queue);
            queue.rows = rows;
        }
        // A program may read or write any of the block's matrices.
        let (is_program, is_product) = (matches!(work, Work::Program(..)), matches!(work, Work::Product(_)));
        let must_follow = |earlier: &&Waiting| {
            let overlaps = |own: &Range<u64>| own.start < earlier.writes.end && earlier.writes.start < own.end;
            is_program || matches!(earlier.work, Work::Program(..)) || touches.iter().any(overlaps)
        };
        let least = queue.waiting.iter().filter(must_follow).map(|earlier| earlier.round).max().unwrap_or(0);
        let round = least + (least + usize::from(is_product)) % 2;
        queue.waiting.push(Waiting { work, round, writes: touches.last().cloned().unwrap_or_default() });
    }

    /// The same, for a sum over rows that adds to `bias` and the weights before it. Its last argument is the workspace.
    ///
    /// # Safety
    /// As for [`Cuda::launch`].
    pub(super) unsafe fn sum(&self, launch: Launch, bias: u64) {
        let mut queue = self.queue.lock().expect("no holder panics");
        let Some(queue) = queue.as_mut() else { return self.start(Work::Layer(launch)) };
        if queue.summed.contains(&bias) || launch.blocks.iter().product::<usize>() > SHARES {
            self.start_stages(queue);
            self.start_sums(queue);
        }
        if launch.blocks.iter().product::<usize>() > SHARES {
            return self.start(Work::Layer(launch));
        }
        let (_, arguments) = launch.arguments.split_last().expect("it has a workspace");
        if !self.add_sum(queue, &launch.function.name, arguments, launch.blocks) {
            self.start_stages(queue);
            self.start_sums(queue);
            self.add_sum(queue, &launch.function.name, arguments, launch.blocks);
        }
        queue.summed.push(bias);
    }

    /// Gives it its own part of the workspace. False if there is no room.
    fn add_sum(&self, queue: &mut Queue, name: &str, arguments: &[Argument], blocks: [usize; 3]) -> bool {
        let (first, count) = (queue.sum_blocks as u64, blocks.iter().product::<usize>());
        let partials = self.workspaces[1].start + first * (PARTIAL_BYTES / SHARES) as u64;
        let last =
            [Argument::of(&[partials, self.workspaces[2].start + 4 * first]), Argument::of(&blocks.map(|n| n as u64))];
        let words = encoded(kind(name), &[arguments, &last].concat());
        let fits = queue.sum_blocks + count <= SHARES && queue.sums.len() + words.len() <= WORDS;
        if fits {
            queue.has_fused |= !queue.sums.is_empty();
            queue.sums.extend(words);
            queue.sum_blocks += count;
        }
        fits
    }

    fn start_fused(&self, function: &Function, blocks: usize, words: &[u64], more: &[Argument]) {
        let stages: [u64; WORDS] = std::array::from_fn(|at| words.get(at).copied().unwrap_or(0));
        // SAFETY: each stage has the arguments of its own kernel, which `fused.cu` reads in the same order.
        unsafe { self.start_with(function, [blocks, 1, 1], Some(&stages), more) }
    }

    fn start_sums(&self, queue: &mut Queue) {
        self.start_fused(
            &queue.kernels[1],
            std::mem::take(&mut queue.sum_blocks),
            &std::mem::take(&mut queue.sums),
            &[],
        );
        queue.summed.clear();
    }

    fn start_stages(&self, queue: &mut Queue) {
        let mut waiting = std::mem::take(&mut queue.waiting);
        waiting.sort_by_key(|own| own.round);
        let (mut waiting, mut summaries) = (waiting.into_iter().peekable(), None);
        let rows = queue.rows;
        while let Some(first) = waiting.next() {
            let Some(mut words) = first.work.encoded().filter(|_| rows <= MOST_ROWS) else {
                self.start(first.work);
                continue;
            };
            let mut together = vec![first.work];
            let room =
                |words: &[u64], next: &Waiting| next.work.encoded().filter(|own| words.len() + own.len() < WORDS);
            while let Some(more) = waiting.peek().and_then(|next| room(&words, next)) {
                words.extend(more);
                together.extend(waiting.next().map(|next| next.work));
            }
            if together.len() == 1 {
                together.into_iter().for_each(|alone| self.start(alone));
                continue;
            }
            let values = Argument::from(self.workspaces[3].words());
            self.start_fused(&queue.kernels[0], rows.div_ceil(BLOCK_ROWS), &words, &[rows.into(), values]);
            queue.has_fused = true;
            for work in together {
                if let Work::Program(Launch { arguments, .. }, _, count @ 1..) = work {
                    summaries =
                        Some(([values, rows.into(), arguments[2], arguments[3]], [rows.div_ceil(BLOCK), count, 1]));
                }
            }
        }
        // A pass has one program with summaries.
        if let Some((arguments, blocks)) =
            summaries.filter(|(own, blocks)| !self.add_sum(queue, SUMMARIES, own, *blocks))
        {
            self.start_sums(queue);
            self.add_sum(queue, SUMMARIES, &arguments, blocks);
        }
    }

    /// Starts the stages that wait, so that other work can follow them.
    pub(super) fn flush_stages(&self) {
        self.with_queue(|queue| self.start_stages(queue));
    }

    pub(super) fn flush(&self) {
        self.with_queue(|queue| {
            self.start_stages(queue);
            self.start_sums(queue);
        });
    }
}
