import { useCallback, type ReactNode } from 'react';

export function Pixels({ label, pixels }: { label: string; pixels: ImageData }): ReactNode {
  const paint = useCallback(
    (canvas: HTMLCanvasElement | null) => canvas?.getContext('2d')?.putImageData(pixels, 0, 0),
    [pixels],
  );
  const { width, height } = pixels;
  return <canvas ref={paint} role="img" aria-label={label} width={width} height={height} />;
}
