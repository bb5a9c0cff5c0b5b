//! Which GPU `auto` takes, given each API's devices and each device's verdict.

use std::fmt;

use super::trial::Verdict;
use crate::backends::gpu::{Gpu, GpuApi, GpuKind};

/// A GPU must be this many times as fast as the processor. Timings vary, and in a tie the processor
/// is better: it takes memory only as the context fills, and leaves the desktop responsive.
const LEAST_SPEEDUP: f64 = 1.1;

/// What the flags say of the GPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wish {
    /// Only a device of this number will do.
    pub(crate) number: Option<usize>,
    /// A GPU is wanted even if the processor is faster.
    pub(crate) wants_gpu: bool,
}

/// A GPU that has been looked at.
pub(crate) struct Candidate {
    pub(crate) api: GpuApi,
    pub(crate) gpu: Gpu,
    verdict: Verdict,
}

/// The decision. It displays as one line, with the reason.
pub(crate) struct Choice {
    /// `None` for the processor.
    pub(crate) taken: Option<Candidate>,
    pub(crate) passed_over: Vec<Candidate>,
}

/// Goes through `apis`, the best first. `list` and `judge` are slow, so they are asked only while the
/// answer can change the choice.
pub(super) fn choose(
    apis: &[GpuApi],
    wish: Wish,
    mut list: impl FnMut(GpuApi) -> Vec<Gpu>,
    mut judge: impl FnMut(GpuApi, &Gpu) -> Verdict,
) -> Choice {
    let mut choice = Choice { taken: None, passed_over: Vec::new() };
    for &api in apis {
        for gpu in list(api) {
            let is_wished = wish.number.is_none_or(|number| number == gpu.number);
            if !is_wished || gpu.is_software() || choice.has_no_use_for(&gpu) {
                continue;
            }
            choice.weigh(Candidate { verdict: judge(api, &gpu), api, gpu }, wish);
            // Nothing further down beats a card, and a number means the first API's that works.
            let is_final =
                |it: &Candidate| it.gpu.kind == GpuKind::Discrete || wish.number.is_some();
            if choice.taken.as_ref().is_some_and(is_final) {
                return choice;
            }
        }
    }
    choice
}

impl Choice {
    /// Whether it has found no GPU to look at.
    pub(crate) fn is_empty(&self) -> bool {
        self.taken.is_none() && self.passed_over.is_empty()
    }

    /// The GPUs that were passed over, each with its verdict.
    pub(crate) fn rejections(&self) -> String {
        self.passed_over.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }

    /// A GPU that is right through one API would be no faster through a worse one.
    fn has_no_use_for(&self, gpu: &Gpu) -> bool {
        let mut seen = self.taken.iter().chain(&self.passed_over);
        seen.any(|it| it.turn_seconds().is_some() && it.gpu.is_same_product(gpu))
            || self.taken.is_some() && gpu.kind == GpuKind::Integrated
    }

    fn weigh(&mut self, candidate: Candidate, wish: Wish) {
        let is_worthwhile = match candidate.verdict {
            Verdict::Passed { gpu, processor } => {
                wish.wants_gpu || processor.turn() >= LEAST_SPEEDUP * gpu.turn()
            }
            Verdict::Failed(_) | Verdict::Untried(_) => false,
        };
        let is_best =
            self.taken.as_ref().is_none_or(|it| candidate.turn_seconds() < it.turn_seconds());
        let left =
            if is_worthwhile && is_best { self.taken.replace(candidate) } else { Some(candidate) };
        self.passed_over.extend(left);
    }
}

impl Candidate {
    /// `None` unless it has passed the check.
    fn turn_seconds(&self) -> Option<f64> {
        match self.verdict {
            Verdict::Passed { gpu, .. } => Some(gpu.turn()),
            Verdict::Failed(_) | Verdict::Untried(_) => None,
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { api, gpu, verdict } = self;
        write!(formatter, "{} device {} ({}), which ", api.name(), gpu.number, gpu.name)?;
        match verdict {
            Verdict::Passed { gpu, processor } => write!(
                formatter,
                "passed the check, at {:.1} times the processor's speed on prompts and {:.1} on replies",
                processor.prefill / gpu.prefill,
                processor.decode / gpu.decode
            ),
            Verdict::Failed(cause) => write!(formatter, "failed the check: {cause}"),
            Verdict::Untried(cause) => write!(formatter, "could not be tried: {cause}"),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.taken, &self.passed_over[..]) {
            (Some(taken), _) => taken.fmt(formatter),
            (None, []) => write!(formatter, "cpu, since no GPU was found"),
            (None, _) => write!(
                formatter,
                "cpu, since no GPU is both right and faster: {}",
                self.rejections()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use ninfer_wgpu::Api;

    use super::super::timing::Timing;
    use super::GpuKind::{Discrete, Integrated, Software, Unknown};
    use super::*;

    const VULKAN: GpuApi = GpuApi::Wgpu(Api::Vulkan);
    const OPENCL: GpuApi = GpuApi::OpenCl;
    const OPENGL: GpuApi = GpuApi::Wgpu(Api::OpenGl);

    type Device = (GpuApi, &'static str, GpuKind, Verdict);

    /// With so many times the speed of a processor that reads prompts six times as fast as it replies.
    fn passed(prefill: f64, decode: f64) -> Verdict {
        let gpu = Timing { prefill: 1.0 / prefill, decode: 6.0 / decode };
        Verdict::Passed { gpu, processor: Timing { prefill: 1.0, decode: 6.0 } }
    }

    fn wrong() -> Verdict {
        Verdict::Failed("it is wrong".into())
    }

    /// The choice, and the devices that were judged for it.
    fn choose_among(devices: &[Device], wish: Wish) -> (Choice, Vec<String>) {
        let of = |api| devices.iter().filter(move |device| device.0 == api);
        let gpu = |(number, &(_, name, kind, _)): (usize, &Device)| Gpu {
            number,
            name: name.into(),
            driver: String::new(),
            kind,
            memory: None,
        };
        let mut judged = Vec::new();
        let list = |api| of(api).enumerate().map(gpu).collect();
        let choice = choose(&[VULKAN, OPENCL, OPENGL], wish, list, |api, gpu| {
            judged.push(format!("{} {}", api.name(), gpu.name));
            of(api).nth(gpu.number).unwrap().3.clone()
        });
        (choice, judged)
    }

    #[track_caller]
    fn check(devices: &[Device], wish: Wish, taken: &str, judged: &[&str]) {
        let (choice, found) = choose_among(devices, wish);
        let name = |it: Candidate| format!("{} {}", it.api.name(), it.gpu.name);
        assert_eq!(choice.taken.map_or("cpu".into(), name), taken);
        assert_eq!(found, judged);
    }

    #[test]
    fn a_software_device_is_never_taken_or_tried() {
        let devices = [
            (VULKAN, "llvmpipe", Software, passed(9.0, 9.0)),
            (OPENCL, "Microsoft Basic Render Driver", Unknown, passed(9.0, 9.0)),
        ];
        check(&devices, Wish::default(), "cpu", &[]);
        check(&devices, Wish { number: Some(0), wants_gpu: true }, "cpu", &[]);
    }

    #[test]
    fn a_laptops_card_ends_the_search() {
        let devices = [
            (VULKAN, "card", Discrete, passed(9.0, 4.0)),
            (VULKAN, "chip", Integrated, passed(3.0, 1.0)),
            (OPENCL, "gfx1100", Unknown, passed(9.0, 9.0)),
        ];
        check(&devices, Wish::default(), "vulkan card", &["vulkan card"]);
    }

    #[test]
    fn a_card_that_is_wrong_through_one_api_still_beats_the_chip_through_the_next() {
        let mut devices = [
            (VULKAN, "card", Discrete, wrong()),
            (VULKAN, "chip", Integrated, passed(3.0, 1.0)),
            (OPENCL, "chip", Unknown, passed(3.0, 1.0)),
            (OPENCL, "card", Unknown, passed(5.0, 4.0)),
            (OPENGL, "Mesa chip (x)", Unknown, passed(9.0, 9.0)),
        ];
        let judged = ["vulkan card", "vulkan chip", "opencl card"];
        check(&devices, Wish::default(), "opencl card", &judged);
        devices[3].3 = passed(2.0, 1.0);
        check(&devices, Wish::default(), "vulkan chip", &judged);
    }

    #[test]
    fn a_gain_on_prompts_outweighs_only_a_small_loss_on_replies() {
        for (prefill, decode, taken) in [
            (3.0, 1.0, "vulkan chip"),
            (3.0, 0.85, "vulkan chip"),
            (9.0, 0.5, "cpu"),
            (1.05, 1.05, "cpu"),
            (0.3, 1.5, "cpu"),
        ] {
            let devices = [
                (VULKAN, "chip", Integrated, passed(prefill, decode)),
                (OPENGL, "chip", Unknown, passed(9.0, 9.0)),
            ];
            check(&devices, Wish::default(), taken, &["vulkan chip"]);
        }
    }

    #[test]
    fn a_gpu_that_is_asked_for_may_be_slow_but_not_wrong() {
        let devices = [
            (VULKAN, "card", Discrete, wrong()),
            (VULKAN, "chip", Integrated, passed(0.5, 0.5)),
            (OPENCL, "other", Unknown, Verdict::Untried("it is busy".into())),
        ];
        let numbered = |number| Wish { number: Some(number), wants_gpu: true };
        check(&devices, numbered(1), "vulkan chip", &["vulkan chip"]);
        check(&devices, numbered(0), "cpu", &["vulkan card", "opencl other"]);
    }

    #[test]
    fn the_reason_is_one_line_with_the_figures() {
        let said = |devices: &[Device]| choose_among(devices, Wish::default()).0.to_string();
        assert_eq!(said(&[]), "cpu, since no GPU was found");
        assert_eq!(
            said(&[(VULKAN, "chip", Integrated, passed(3.0, 1.0))]),
            "vulkan device 0 (chip), which passed the check, at 3.0 times the processor's \
             speed on prompts and 1.0 on replies"
        );
        assert_eq!(
            said(&[(OPENCL, "card", Unknown, wrong())]),
            "cpu, since no GPU is both right and faster: opencl device 0 (card), which failed \
             the check: it is wrong"
        );
    }
}
