import react from '@vitejs/plugin-react';
import { defineConfig } from 'vite';

export default defineConfig({
  root: 'src/renderer',
  base: './',
  plugins: [react()],
  build: {
    outDir: '../../dist/renderer',
    emptyOutDir: true,
    // The content policy allows no data: URLs.
    assetsInlineLimit: 0,
    // It is read from the disk, so one file loads sooner than several.
    chunkSizeWarningLimit: 1000,
    // For the packages' third-party notices.
    license: { fileName: 'licences.json' },
  },
});
