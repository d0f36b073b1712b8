const KEY = 'owner-token';

function tokenInAddress(): string | null {
  return new URLSearchParams(location.hash.slice(1)).get('token');
}

/** Moves the owner's token out of the address, where it would be seen, shared and bookmarked. */
export function takeOwnerToken(): string {
  const token = tokenInAddress();
  if (token !== null) {
    sessionStorage.setItem(KEY, token);
    history.replaceState(null, '', location.pathname);
  }
  // An address that differs only in its fragment does not load the page again.
  addEventListener('hashchange', () => {
    if (tokenInAddress() !== null) location.reload();
  });
  // Anything else can't go into a header, and is no token of ours.
  return sessionStorage.getItem(KEY)?.replace(/[^\w-]/g, '') ?? '';
}
