import { StrictMode } from 'react';
import { createRoot } from 'react-dom/client';
import { z } from 'zod';
import { limitInWords } from '../shared/errors.ts';
import { App } from './app.tsx';
import { recordHistory, watchHost } from './host/connection.ts';
import { dropStrayClicks } from './parts/double-clicks.ts';
import './styles/controls.css';
import './styles/figures.css';
import './styles/layout.css';
import './styles/theme.css';

z.config({ customError: limitInWords });
dropStrayClicks();
void watchHost(recordHistory);

createRoot(document.body.appendChild(document.createElement('div'))).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
