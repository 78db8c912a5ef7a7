"""Spoken clips from espeak-ng, and the spectrogram that Whisper takes."""

import io
import subprocess
import wave

import numpy as np

RATE = 16_000
_WINDOW, _HOP, _FRAMES, _BANDS = 400, 160, 3000, 80


def spoken(text, rate=RATE):
    done = subprocess.run(
        ["espeak-ng", "-s", "150", "--stdout", text], capture_output=True, check=True
    )
    with wave.open(io.BytesIO(done.stdout)) as clip:
        samples = np.frombuffer(clip.readframes(1 << 28), np.int16) / 32768
        return resampled(samples, clip.getframerate(), rate)


def phonemes(text):
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", text]
    return " ".join(
        subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()
    )


def resampled(samples, old, new=RATE):
    length = len(samples) * new // old
    return (np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)).astype(np.float32)


def log_mel(samples):
    """30 seconds, as (1, bands, frames)."""
    padded = np.pad(np.pad(samples, (0, _FRAMES * _HOP - len(samples))), _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP][:_FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4)[None].astype(np.float32)


def _filters():
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels)."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, _BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    bins = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    triangles = [np.interp(bins, edges[at : at + 3], (0, 1, 0)) for at in range(_BANDS)]
    return np.array(triangles) * (2 / (edges[2:] - edges[:-2]))[:, None]
