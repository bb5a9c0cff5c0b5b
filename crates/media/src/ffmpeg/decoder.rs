//! From packets to frames. Only the decoders named here are ever opened.

use std::ffi::{CStr, c_int};
use std::ptr;

use ffmpeg_sys_next as sys;
use ninfer_picture::Size;

use super::{DecodedFrame, Demuxer, FfmpegError, Packet, allocated, configure};
use crate::Error;
use crate::kind::MediaFileKind;

const VIDEO_DECODERS: [&CStr; 5] = [c"h264", c"hevc", c"vp8", c"vp9", c"gif"];
/// Each thread holds frames of its own.
const MAX_THREADS: usize = 8;
/// Decoders compare their padded size with their limit.
const PADDING: u32 = 128;

pub(crate) struct FfmpegDecoder(*mut sys::AVCodecContext);

/// What a decoder has to give.
pub(crate) enum DecoderOutput {
    DecodedFrame(DecodedFrame),
    NeedsInput,
    Finished,
}

impl FfmpegDecoder {
    /// A decoder that fails at the first fault, and on a picture much larger than `size`.
    pub(crate) fn for_image(kind: MediaFileKind, size: Size) -> Result<Self, Error> {
        let decoder = Self::new(match kind {
            MediaFileKind::Png => c"png",
            MediaFileKind::Jpeg => c"mjpeg",
            MediaFileKind::WebP => c"webp",
            MediaFileKind::Gif => c"gif",
            MediaFileKind::Bmp => c"bmp",
            MediaFileKind::Tiff => c"tiff",
            _ => return Err(Error::NotAnImage(kind.name())),
        })?;
        // The TIFF decoder would count each tag that it does not know as a fault.
        if kind != MediaFileKind::Tiff {
            // SAFETY: the context is live and not yet open.
            unsafe { (*decoder.0).err_recognition = sys::AV_EF_EXPLODE };
        }
        decoder.open(kind, padded(size))
    }

    /// A decoder that conceals faults, as a player's does.
    pub(crate) fn for_video(
        kind: MediaFileKind,
        source: &Demuxer,
        max_pixels: u64,
    ) -> Result<Self, Error> {
        let codec = source.codec();
        if !VIDEO_DECODERS.contains(&codec) {
            let coding = match &*codec.to_string_lossy() {
                "none" | "unknown_codec" => "an unknown coding".into(),
                name => name.to_uppercase(),
            };
            return Err(Error::UnsupportedVideo(format!("{} in {coding}", kind.name())));
        }
        let decoder = Self::new(codec)?;
        // SAFETY: the context is live and not yet open, and the parameters are copied.
        unsafe {
            FfmpegError::check(sys::avcodec_parameters_to_context(decoder.0, source.parameters()))
                .map_err(|failure| kind.damaged(failure))?;
            (*decoder.0).thread_count = rayon::current_num_threads().min(MAX_THREADS) as c_int;
            // Otherwise H.264 guesses how far frames are reordered, and drops some while it learns.
            (*decoder.0).strict_std_compliance = sys::FF_COMPLIANCE_STRICT;
            // After a jump into an open group of H.264, FFmpeg 5 withholds the sound frames at the end.
            (*decoder.0).flags |= sys::AV_CODEC_FLAG_OUTPUT_CORRUPT as c_int;
        }
        // A video at the limit must still open with its padding, but a claimed size cannot raise
        // the limit more than twofold.
        let with_padding = padded(source.size()).min(max_pixels.saturating_mul(2));
        decoder.open(kind, max_pixels.max(with_padding))
    }

    fn new(name: &CStr) -> Result<Self, Error> {
        configure();
        // SAFETY: the name is a C string.
        let codec = unsafe { sys::avcodec_find_decoder_by_name(name.as_ptr()) };
        if codec.is_null() {
            return Err(Error::NotBuiltIn(name.to_string_lossy().to_uppercase()));
        }
        // SAFETY: the codec is one of FFmpeg's.
        Ok(Self(allocated(unsafe { sys::avcodec_alloc_context3(codec) })))
    }

    fn open(self, kind: MediaFileKind, max_pixels: u64) -> Result<Self, Error> {
        // SAFETY: the context is live, not yet open, and knows its codec.
        let code = unsafe {
            (*self.0).max_pixels = max_pixels.min(c_int::MAX as u64) as i64;
            sys::avcodec_open2(self.0, ptr::null(), ptr::null_mut())
        };
        FfmpegError::check(code).map(|()| self).map_err(|failure| kind.damaged(failure))
    }

    /// `None` ends the input.
    pub(crate) fn send(&mut self, packet: Option<&Packet>) -> Result<(), FfmpegError> {
        let packet = packet.map_or(ptr::null(), |packet| packet.0);
        // SAFETY: the context is open, and takes its own reference to the packet's bytes.
        FfmpegError::check(unsafe { sys::avcodec_send_packet(self.0, packet) })
    }

    pub(crate) fn receive(&mut self) -> Result<DecoderOutput, FfmpegError> {
        let frame = DecodedFrame::new();
        // SAFETY: the context is open and the frame is blank.
        match unsafe { sys::avcodec_receive_frame(self.0, frame.0) } {
            sys::AVERROR_EOF => Ok(DecoderOutput::Finished),
            code if code == sys::AVERROR(sys::EAGAIN) => Ok(DecoderOutput::NeedsInput),
            code => FfmpegError::check(code).map(|()| DecoderOutput::DecodedFrame(frame)),
        }
    }

    /// Whether the next packets may be passed over if no other frame depends on them.
    pub(crate) fn skip_unreferenced(&mut self, skip: bool) {
        use sys::AVDiscard::{AVDISCARD_DEFAULT, AVDISCARD_NONREF};
        // SAFETY: the context is live, and this field may be set between packets.
        unsafe {
            // What HEVC calls unreferenced may still be needed by a higher temporal layer.
            let skip = skip && (*self.0).codec_id == sys::AVCodecID::AV_CODEC_ID_H264;
            (*self.0).skip_frame = if skip { AVDISCARD_NONREF } else { AVDISCARD_DEFAULT };
        }
    }

    /// Forgets all frames, before a jump to a key frame.
    pub(crate) fn reset(&mut self) {
        // SAFETY: the context is open.
        unsafe { sys::avcodec_flush_buffers(self.0) };
    }
}

impl Drop for FfmpegDecoder {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and is not used again.
        unsafe { sys::avcodec_free_context(&mut self.0) };
    }
}

fn padded(size: Size) -> u64 {
    Size::new(size.width.saturating_add(PADDING), size.height.saturating_add(PADDING)).pixels()
}
