import './styles/theme.css';
import './styles/controls.css';
import './styles/layout.css';
import './styles/figures.css';
import { StrictMode } from 'react';
import { createRoot } from 'react-dom/client';
import { z } from 'zod';
import { limitInWords } from '../shared/errors.ts';
import { App } from './app.tsx';
import { watchHost } from './host/connection.ts';
import { recordHistory } from './host/history.ts';

z.config({ customError: limitInWords });
void watchHost(recordHistory);

createRoot(document.body.appendChild(document.createElement('div'))).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
