//! JPEG's YCbCr to RGB in integers, with the interpolation and the rounding that libjpeg has, since
//! that is what models were trained on.

use crate::ffmpeg::{ColourModel, DecodedFrame, SampleFormat};

/// Whether the format is 8-bit 4:4:4, 4:2:2, 4:4:0 or 4:2:0.
pub(super) fn covers(format: SampleFormat) -> bool {
    format.model == ColourModel::YCbCr
        && format.byte_planes
        && format.subsampling.iter().all(|&s| s < 2)
}

/// Space for one row's work.
#[derive(Default)]
pub(super) struct JpegRows {
    /// Four times a row of chroma, with a sample more at each end.
    sums: Vec<u16>,
    chroma: [Vec<u8>; 2],
}

impl JpegRows {
    pub(super) fn convert(
        &mut self,
        frame: &DecodedFrame,
        format: SampleFormat,
        y: usize,
        rgb: &mut [[u8; 3]],
    ) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn wide(
                rows: &mut JpegRows,
                frame: &DecodedFrame,
                format: SampleFormat,
                y: usize,
                rgb: &mut [[u8; 3]],
            ) {
                rows.convert_inline(frame, format, y, rgb);
            }
            // SAFETY: the processor has AVX2.
            return unsafe { wide(self, frame, format, y, rgb) };
        }
        self.convert_inline(frame, format, y, rgb);
    }

    #[inline(always)]
    fn convert_inline(
        &mut self,
        frame: &DecodedFrame,
        format: SampleFormat,
        y: usize,
        rgb: &mut [[u8; 3]],
    ) {
        self.upsample(frame, format, 1, y);
        self.upsample(frame, format, 2, y);
        let [cb, cr] = &self.chroma;
        for (((pixel, &luma), &cb), &cr) in rgb.iter_mut().zip(frame.bytes(0, y)).zip(cb).zip(cr) {
            let (cb, cr) = (i32::from(cb) - 128, i32::from(cr) - 128);
            // The factors are 1.402, 0.34414, 0.71414 and 1.772, with 16 fractional bits.
            let add = |term: i32| (i32::from(luma) + ((term + 32_768) >> 16)).clamp(0, 255) as u8;
            *pixel = [add(91_881 * cr), add(-22_554 * cb - 46_802 * cr), add(116_130 * cb)];
        }
    }

    /// On each halved axis, takes three parts of the nearest sample and one of the next nearest.
    #[inline(always)]
    fn upsample(&mut self, frame: &DecodedFrame, format: SampleFormat, component: usize, y: usize) {
        let [across, down] = format.subsampling.map(|shift| shift == 1);
        let (width, height) = frame.extent(component);
        let (near, far) = match (down, y % 2) {
            (false, _) => (y, y),
            (true, 0) => (y / 2, (y / 2).saturating_sub(1)),
            (true, _) => (y / 2, (y / 2 + 1).min(height - 1)),
        };
        let samples = frame.bytes(component, near).iter().zip(frame.bytes(component, far));
        self.sums.resize(width + 2, 0);
        for (sum, (&near, &far)) in self.sums[1..].iter_mut().zip(samples) {
            *sum = 3 * u16::from(near) + u16::from(far);
        }
        self.sums[0] = self.sums[1];
        self.sums[width + 1] = self.sums[width];

        // The biases alternate, so that halves do not all round the same way.
        let output = &mut self.chroma[component - 1];
        output.resize(2 * width, 0);
        if across {
            let (left, right) = if down { (8, 7) } else { (4, 8) };
            let sums = self.sums.iter().zip(&self.sums[1..]).zip(&self.sums[2..]);
            for (pair, ((before, own), after)) in output.as_chunks_mut().0.iter_mut().zip(sums) {
                let mix = |other: u16| own.wrapping_mul(3).wrapping_add(other) >> 4;
                *pair =
                    [mix(before.wrapping_add(left)) as u8, mix(after.wrapping_add(right)) as u8];
            }
        } else {
            let bias = 1 + y as u16 % 2;
            for (sample, sum) in output.iter_mut().zip(&self.sums[1..]) {
                *sample = (sum.wrapping_add(bias) >> 2) as u8;
            }
        }
    }
}
