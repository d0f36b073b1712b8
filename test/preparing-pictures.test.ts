import fs from 'node:fs';
import path from 'node:path';
import { crc32 } from 'node:zlib';
import sharp from 'sharp';
import { describe, expect, test } from 'vitest';
import {
  stepsOfProcessor,
  stepsOfTimm,
} from '../src/main/models/sources/tasks/image-processors.ts';
import { decodePicture } from '../src/main/tasks/media/pictures/decode.ts';
import { preparePicture } from '../src/main/tasks/media/pictures/prepare.ts';
import { resample } from '../src/main/tasks/media/pictures/resample.ts';
import { valuesOf } from '../src/shared/tensor-values.ts';
import { ROOT } from './support/folders.ts';
import { paintedPicture, plainPicture, quarters } from './support/pictures.ts';

const { sizes, cases } = JSON.parse(
  fs.readFileSync(path.join(ROOT, 'test/fixtures/prepared-pictures.json'), 'utf8'),
);
const PORTS = { input: 'x', dtype: 'float32', channels_last: false } as const;

const noise = await Promise.all(
  sizes.map(([width, height]) =>
    paintedPicture(width, height, (x, y) =>
      [1, 2, 3].map((colour) => (x * x * 3 + y * 29 + x * y * colour) % 256),
    )
      .png()
      .toBuffer(),
  ),
);

test.for(cases)('picture %# is prepared as by transformers or timm', async (recorded) => {
  const { processor, timm, prepared } = recorded as never;
  const steps = timm ? stepsOfTimm(timm) : stepsOfProcessor(processor, undefined);
  // torchvision rounds its weights more coarsely than Pillow.
  const tolerance = (2 * steps.scale) / Math.min(...steps.std) + 0.001;
  for (const [index, { shape, samples }] of prepared.entries()) {
    const preparation = { ...steps, ...PORTS };
    const [tensor] = (await preparePicture({ source: noise[index], preparation })).tensors;
    expect(tensor.shape, JSON.stringify(processor)).toEqual(shape);
    const values = valuesOf(tensor) as Float32Array;
    const errors = samples.map((sample, place) =>
      Math.abs(values[((place + 1) * 104729) % values.length] - sample),
    );
    expect(Math.max(...errors), JSON.stringify(processor)).toBeLessThan(tolerance);
  }
});

test('channels may come last, in another order or as one; a mask tells the padding', async () => {
  const steps = stepsOfProcessor(
    { do_resize: false, do_normalize: false, do_rescale: false },
    'vit',
  );
  const source = await plainPicture('#ff8000', 2, 1).png().toBuffer();
  const prepare = async (more: object) => {
    const { tensors } = await preparePicture({
      source,
      preparation: { ...steps, ...PORTS, ...more },
    });
    return tensors.map((tensor) => [tensor.shape, Array.from(valuesOf(tensor), Number)]);
  };
  expect(await prepare({ channels_last: true, channels: 'bgr', dtype: 'uint8' })).toEqual([
    [
      [1, 1, 2, 3],
      [0, 128, 255, 0, 128, 255],
    ],
  ]);
  const padded = { pad: { width: 3, height: 2 }, mask: { input: 'pixel_mask' } };
  expect(await prepare({ channels: 'grey', dtype: 'float16', ...padded })).toEqual([
    [
      [1, 1, 2, 3],
      [151, 151, 0, 0, 0, 0],
    ],
    [
      [1, 2, 3],
      [1, 1, 0, 0, 0, 0],
    ],
  ]);
});

test.for([
  [{ do_thumbnail: true }, /"do_thumbnail", which is not supported/],
  [{ size: { min_pixels: 9 } }, /"size/],
  [{ resample: 9 }, /"resample", with a wrong value \(it must be at most 5\)/],
  [{ do_center_crop: true }, /no height and width in "crop_size"/],
  [{ image_processor_type: 'DonutImageProcessor' }, /by DonutImageProcessor, which is not/],
] as const)('the setting %j is refused by its name', ([settings, message]) => {
  expect(() => stepsOfProcessor(settings, 'vit')).toThrow(message);
});

/** The colour in the middle of each quarter. */
async function coloursOf(bytes: Uint8Array) {
  const { width, height, rgb } = await decodePicture({ bytes });
  const colours = [0, 1, 2, 3].flatMap((quarter) => {
    const [x, y] = [width * (1 + 2 * (quarter & 1)), height * (1 + (quarter & 2))];
    const start = ((y >> 2) * width + (x >> 2)) * 3;
    return [...rgb.subarray(start, start + 3)];
  });
  return { width, height, colours };
}

const near = (colours: number[], by: number) =>
  colours.map((value) => expect.toSatisfy((found) => Math.abs(found - value) <= by));
const QUARTERS = [255, 0, 0, 0, 255, 0, 0, 0, 255, 255, 255, 255];

describe('a file as people save it', () => {
  const clear = (x: number, y: number) => x >= 40 && y >= 20;
  const withAlpha = () =>
    paintedPicture(80, 40, (x, y) =>
      clear(x, y) ? [0, 0, 0, 0] : [x < 40 && y < 20, x >= 40, y >= 20, 1].map((on) => 255 * +on),
    );

  test.for(
    Object.entries({
      JPEG: () => quarters().jpeg(),
      'progressive JPEG': () => quarters().jpeg({ progressive: true }),
      'palette PNG': () => quarters().png({ palette: true }),
      'interlaced 16-bit PNG': () => quarters().toColourspace('rgb16').png({ progressive: true }),
      WebP: () => quarters().webp(),
      'PNG with alpha': () => withAlpha().png(),
      '16-bit PNG with alpha': () => withAlpha().toColourspace('rgb16').png(),
      'WebP with alpha': () => withAlpha().webp({ lossless: true }),
      'PNG with a profile': () => quarters().withIccProfile('srgb').png(),
    }),
  )('%s gives the colours that a viewer shows', async ([, make]) => {
    const found = await coloursOf(await make().toBuffer());
    expect(found).toEqual({ width: 80, height: 40, colours: near(QUARTERS, 4) });
  });

  test.for(['jpeg', 'png', 'webp'] as const)('a %s is turned by its EXIF', async (format) => {
    const turns = [
      [2, 0, true],
      [3, 180],
      [4, 180, true],
      [5, 90, true],
      [6, 270],
      [7, 270, true],
      [8, 90],
    ] as const;
    for (const [orientation, angle, isMirrored] of turns) {
      const turned = await quarters().rotate(angle).png().toBuffer();
      const stored = sharp(turned)
        .flop(isMirrored === true)
        .withMetadata({ orientation });
      const found = await coloursOf(await stored.toFormat(format).toBuffer());
      expect(found, `${orientation}`).toEqual({
        width: 80,
        height: 40,
        colours: near(QUARTERS, 6),
      });
    }
  });

  test.for([
    ['b-w', 'jpeg'],
    ['b-w', 'png'],
    ['grey16', 'png'],
  ] as const)('%s in a %s gives three equal channels', async ([space, format]) => {
    const grey = plainPicture('#606060').toColourspace(space).toFormat(format);
    expect((await coloursOf(await grey.toBuffer())).colours).toEqual(near(Array(12).fill(96), 2));
  });

  test('CMYK is converted by its profile', async () => {
    const printed = plainPicture('#b07850').withIccProfile('cmyk').toColourspace('cmyk').jpeg();
    const { colours } = await coloursOf(await printed.toBuffer());
    expect(colours.slice(0, 3)).toEqual(near([0xb0, 0x78, 0x50], 20));
  });

  test('an animation gives its first frame', async () => {
    const frames = [
      await quarters().png().toBuffer(),
      await plainPicture('black', 80, 40).png().toBuffer(),
    ];
    const bytes = await sharp(frames, { join: { animated: true } })
      .webp({ lossless: true })
      .toBuffer();
    expect(await coloursOf(bytes)).toEqual({ width: 80, height: 40, colours: QUARTERS });
  });

  test.for([
    [400, 304],
    [407, 303],
  ])(
    'shrinking %i × %i pixels while decoding hardly changes the result',
    async ([width, height]) => {
      const waves = (x: number, y: number) =>
        [9, 23, 41].map((length) => 128 + 120 * Math.sin(x / length) * Math.cos(y / 31));
      const bytes = await paintedPicture(width, height, waves)
        .withMetadata({ orientation: 6 })
        .jpeg({ chromaSubsampling: '4:4:4' })
        .toBuffer();
      const size = { width: 15, height: 20 };
      const exact = resample(await decodePicture({ bytes }), size, 'bicubic').rgb;
      const { rgb } = await decodePicture({ bytes, size });
      expect(Math.max(...exact.map((value, index) => Math.abs(value - rgb[index])))).toBeLessThan(
        4,
      );
    },
  );
});

describe('a file that is refused', () => {
  const latin1 = (text: string) => Buffer.from(text, 'latin1');

  test.for([
    ['', /is empty/],
    ['hello', /is not a JPEG, PNG or WebP picture/],
    ['\0\0\0\x18ftypheic\0\0\0\0', /is a HEIC picture, not JPEG, PNG or WebP/],
    ['%PDF-1.7', /is a PDF document/],
    ['<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', /is an SVG drawing/],
    ['GIF89a', /is a GIF picture/],
    ['RIFF\0\0\0\0WAVEfmt ', /is a video or a sound/],
  ] as const)('%j is named for what it is', async ([start, message]) => {
    await expect(decodePicture({ bytes: latin1(start) })).rejects.toMatchObject({
      code: 'media_unreadable',
      message: expect.stringMatching(message),
    });
  });

  test('no other decoder is left in the process', async () => {
    await decodePicture({ bytes: noise[0] });
    const drawing = latin1('<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>');
    await expect(sharp(drawing).metadata()).rejects.toThrow(/unsupported image format/);
  });

  test.for(['jpeg', 'png', 'webp'] as const)(
    'a cut %s is not filled up with grey',
    async (format) => {
      const whole = await sharp(noise[0]).toFormat(format).toBuffer();
      for (const share of [0.01, 0.5, 0.9]) {
        const bytes = whole.subarray(0, whole.length * share);
        await expect(decodePicture({ bytes })).rejects.toThrow(/damaged or cut short/);
      }
    },
  );

  test('too many pixels or bytes are refused before any is decoded', async () => {
    const claiming = (width: number, height: number) => {
      const bytes = Buffer.from(noise[2]);
      bytes.writeUInt32BE(width, 16);
      bytes.writeUInt32BE(height, 20);
      bytes.writeUInt32BE(crc32(bytes.subarray(12, 29)), 29);
      return decodePicture({ bytes });
    };
    await expect(claiming(20_000, 20_000)).rejects.toThrow(
      /20000 × 20000 pixels; the limit is 128 mega/,
    );
    await expect(claiming(1, 70_000)).rejects.toMatchObject({ code: 'media_too_large' });
    await expect(decodePicture({ bytes: new Uint8Array(2 ** 26 + 1) })).rejects.toThrow(
      /limit for a picture is 64/,
    );
  });
});
