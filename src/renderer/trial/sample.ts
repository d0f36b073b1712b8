import { StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';

const WIDTH = 640;
const HEIGHT = 480;

type Brush = OffscreenCanvasRenderingContext2D;

/** A larger picture is scaled down to this, since some browsers give no larger canvas. */
const LONGEST_SIDE = 4096;

type Picture = ImageBitmap | OffscreenCanvas;

/** The sample that comes with the app. It turns a picture's own pixels into grey ones, which is no task. */
export function isSample({ name, first_name: firstName, inputs, outputs }: ModelSummary): boolean {
  const ports = [...inputs, ...outputs].map((port) => `${port.name} ${port.dtype}`);
  return (firstName ?? name) === 'find-edges' && ports.join() === 'picture uint8,edges uint8';
}

export async function readPicture(file: File): Promise<Picture> {
  try {
    return await createImageBitmap(file);
  } catch {
    const message = `"${file.name}" can't be read as a picture.`;
    throw new StagecoachError('file_damaged', message, 'Choose a PNG, JPEG or WebP file.');
  }
}

function brushFor(width: number, height: number): OffscreenCanvasRenderingContext2D {
  const brush = new OffscreenCanvas(width, height).getContext('2d');
  if (!brush) throw new Error('This browser gives no canvas to draw on');
  return brush;
}

export function pngOf(pixels: ImageData): Promise<Blob> {
  const brush = brushFor(pixels.width, pixels.height);
  brush.putImageData(pixels, 0, 0);
  return brush.canvas.convertToBlob();
}

export function pixelsOf(picture: Picture): ImageData {
  const scale = Math.min(LONGEST_SIDE / Math.max(picture.width, picture.height), 1);
  const [width, height] = [Math.ceil(picture.width * scale), Math.ceil(picture.height * scale)];
  const brush = brushFor(width, height);
  brush.fillStyle = 'white';
  brush.fillRect(0, 0, width, height);
  brush.drawImage(picture, 0, 0, width, height);
  return brush.getImageData(0, 0, width, height);
}

export function tensorOfPixels({ width, height, data }: ImageData): Tensor {
  const colours = new Uint8Array(height * width * 3);
  for (let index = 0; index < colours.length; index++)
    colours[index] = data[index + Math.floor(index / 3)] ?? 0;
  return { name: 'picture', dtype: 'uint8', shape: [height, width, 3], data: colours };
}

export function pixelsOfGrey({ shape: [height = 1, width = 1], data }: Tensor): ImageData {
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  const { data: rgba } = pixels;
  data.forEach((grey, index) => {
    rgba[4 * index] = rgba[4 * index + 1] = rgba[4 * index + 2] = grey;
  });
  return pixels;
}

function fill(brush: Brush, colour: string | CanvasGradient, outline: string): void {
  brush.fillStyle = colour;
  brush.fill(new Path2D(outline));
}

function disc(x: number, y: number, radius: number): string {
  return `M${x - radius} ${y}a${radius} ${radius} 0 1 0 ${2 * radius} 0a${radius} ${radius} 0 1 0 ${-2 * radius} 0`;
}

function drawWheel(brush: Brush, x: number, y: number, radius: number): void {
  brush.strokeStyle = '#24160f';
  brush.lineWidth = 6;
  brush.stroke(new Path2D(disc(x, y, radius)));
  brush.lineWidth = 3;
  for (let angle = 0; angle < 2 * Math.PI; angle += Math.PI / 5) {
    brush.stroke(new Path2D(`M${x} ${y}l${radius * Math.cos(angle)} ${radius * Math.sin(angle)}`));
  }
  fill(brush, '#24160f', disc(x, y, 7));
}

/** The picture that a graph gets until the owner chooses one: a coach in the mountains. */
export function drawLandscape(): OffscreenCanvas {
  const canvas = new OffscreenCanvas(WIDTH, HEIGHT);
  const brush = canvas.getContext('2d');
  if (!brush) return canvas;
  const sky = brush.createLinearGradient(0, 0, 0, 300);
  sky.addColorStop(0, '#3f86a8');
  sky.addColorStop(1, '#f7c98b');
  fill(brush, sky, 'M0 0h640v480H0z');
  fill(brush, '#fff6d8', disc(490, 128, 52));
  fill(brush, '#f4f1ea', 'M70 96a20 20 0 0 1 26-26 30 30 0 0 1 56-2 22 22 0 0 1 34 28z');
  fill(brush, '#5b6391', 'M0 250l96-96 62 56 104-112 118 132 58-46 84 70 56-44 62 50v220H0z');
  fill(brush, '#f4f1ea', 'M262 98l44 49-26-8-16 20-18-22-32 13z');
  fill(brush, '#27494f', 'M0 300q120-62 270-14t370-24v218H0z');
  fill(brush, '#e3b26f', 'M0 338q200-34 380-8t260-6v156H0z');
  fill(brush, '#b97b45', 'M0 436q320-22 640 0v44H0z');
  brush.strokeStyle = '#2f7a55';
  brush.lineCap = 'round';
  brush.lineWidth = 17;
  brush.stroke(new Path2D('M548 410V296m0 72q-34 0-32-42m32 24q32 0 30-36'));
  fill(brush, '#5a3420', 'M176 226h58v22h-58zm66 8h44v14h-44zM338 284h44v12h-14v26h-30z');
  fill(brush, '#a8322a', 'M150 256h190v70q0 50-60 50h-70q-60 0-60-50z');
  fill(brush, '#24160f', 'M140 246h210v11H140zM330 372l130 8v6l-130-4z');
  fill(brush, '#ffe9b0', 'M166 272h40v40h-40zm58 0h42v48h-42zm60 0h40v40h-40z');
  drawWheel(brush, 176, 378, 48);
  drawWheel(brush, 322, 388, 38);
  return canvas;
}
